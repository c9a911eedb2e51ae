"""English number words as digits."""

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_VALUES = {word: value for value, word in enumerate(_SMALL.split())}
_VALUES |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
NUMBER_WORD = f"(?:{'|'.join(sorted(_VALUES, key=len, reverse=True))})"
"""A pattern for one word below a hundred."""
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_BEFORE_PRONOUN = {"the", "this", "that", "which", "no", "any", "each", "every", "another"}
_AFTER_PRONOUN = {"of", "who", "that", "which", "another", "might", "could", "can", "would"}


def with_digits(words: list[str], *, lone_one: bool) -> list[str]:
    """`one` by itself becomes 1 only if `lone_one`, and never in "the one who" and the like."""
    if _VALUES.keys().isdisjoint(words):
        return words
    result, at = [], 0
    while at < len(words):
        if words[at] not in _VALUES:
            result.append(words[at])
            at += 1
            continue
        value, end = _number(words, at)
        stays = words[at:end] == ["one"] and not (lone_one and _is_count(words, at))
        result.append(words[at] if stays else str(value))
        at = end
    return result


def _is_count(words: list[str], at: int) -> bool:
    before, after = words[at - 1] if at else "", words[at + 1] if words[at + 1 :] else ""
    return before not in _BEFORE_PRONOUN and after not in _AFTER_PRONOUN


def _number(words: list[str], start: int) -> tuple[int, int]:
    """The value of the number that begins at `start`, and its end. That is `start` for none."""
    total, group, room, end = 0, 0, 100, start
    for at in range(start, len(words)):
        word = words[at]
        if _VALUES.get(word, room) < room:
            group += _VALUES[word]
            room = 10 if _VALUES[word] >= 20 else 0
        elif word == "hundred" and 0 < group < 100:
            group, room = group * 100, 100
        elif word in _SCALES and group:
            total, group, room = total + group * _SCALES[word], 0, 100
        elif word == "and" and at > start and words[at - 1] in _SCALES:
            continue
        else:
            break
        end = at + 1
    return total + group, end
