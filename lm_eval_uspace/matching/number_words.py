"""Turn English number words into digits, so that "twenty one" in an answer matches the gold 21."""

_BELOW_TWENTY = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_BELOW_TWENTY.split())}
_VALUES |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), start=2)}
# A scale word multiplies the number before it, as in "two thousand".
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}

# A regular expression must try "sixteen" before "six", or it would match only the start.
_LONGEST_FIRST = sorted(_VALUES, key=len, reverse=True)
NUMBER_WORD = f"(?:{'|'.join(_LONGEST_FIRST)})"
"""A pattern for a single word that names a number below a hundred."""

# These words before or after "one" show that it is a pronoun, as in "the one" or "one might".
_BEFORE_PRONOUN = {"the", "this", "that", "which", "no", "any", "each", "every", "another"}
_AFTER_PRONOUN = {"of", "who", "that", "which", "another", "might", "could", "can", "would"}


def with_digits(words: list[str], *, convert_lone_one: bool) -> list[str]:
    """Return the words with each number in digits: "two hundred and six" becomes "206".

    A number must begin with a word from "zero" to "ninety", so "a hundred" is left as it is.

    Args:
        words: Words in lower case.
        convert_lone_one: Whether "one" by itself becomes "1". Even then it stays a word where it
            is clearly a pronoun, as in "the one who".
    """
    if _VALUES.keys().isdisjoint(words):  # A shortcut for a text without number words.
        return words
    result = []
    index = 0
    while index < len(words):
        if words[index] not in _VALUES:
            result.append(words[index])
            index += 1
            continue
        value, end = _read_number(words, index)
        is_lone_one = words[index:end] == ["one"]
        if is_lone_one and (not convert_lone_one or _is_pronoun(words, index)):
            result.append("one")
        else:
            result.append(str(value))
        index = end
    return result


def _is_pronoun(words: list[str], index: int) -> bool:
    """Return whether the "one" at this index is a pronoun."""
    before = words[index - 1] if index > 0 else ""
    after = words[index + 1] if index + 1 < len(words) else ""
    return before in _BEFORE_PRONOUN or after in _AFTER_PRONOUN


def _read_number(words: list[str], start: int) -> tuple[int, int]:
    """Return the value of the number that begins at `start`, and the index after its last word."""
    # A number is read in groups, each of which ends at a word such as "thousand" or "million".
    # After "two thousand three hundred", `total` is 2000 and `group` is 300.
    total = 0  # The sum of the closed groups.
    group = 0  # The value of the group that is still open.
    # The next word belongs to the number only if its value is below this limit. So "twenty one" is
    # a single number, while "one twenty" is two numbers.
    next_value_limit = 100
    index_of_scale: dict[str, int] = {}  # Where each scale word of this number stands.
    end = start
    for index in range(start, len(words)):
        word = words[index]
        if word in index_of_scale:
            # A second number has begun, as in "two thousand five hundred and three thousand". The
            # first one ends before the next "and" after its "thousand", or else at that word.
            after_scale = index_of_scale[word] + 1
            has_and = "and" in words[after_scale:index]
            stop = words.index("and", after_scale) if has_and else after_scale
            return _read_number(words[:stop], start)
        if word in _VALUES and _VALUES[word] < next_value_limit:
            group += _VALUES[word]
            # After "twenty", a word below ten may follow. After "six", only a scale word may.
            next_value_limit = 10 if _VALUES[word] >= 20 else 0
        elif word == "hundred" and group > 0:
            # The group stays open, since a larger scale word may follow: "two hundred thousand".
            group *= 100
            next_value_limit = 100
            index_of_scale[word] = index
        elif word in _SCALES and group > 0:
            # "thousand", "million" and "billion" close the group.
            total += group * _SCALES[word]
            group = 0
            next_value_limit = 100
            index_of_scale[word] = index
            index_of_scale.pop("hundred", None)  # The next group may have hundreds of its own.
        elif word == "and" and index > start and words[index - 1] in _SCALES:
            # Skip the "and" of "two hundred and six". `end` does not advance, so in "two hundred
            # and counting" the "and" is not part of the number.
            continue
        else:
            break
        end = index + 1
    return total + group, end
