"""Search a text for a gold, matching only whole words, and allowing for other spellings.

The entry point is `searchable(text).find(gold)`, which `phrases.py` calls.

A text can be split into words in several ways, and each resulting list is a *reading*. "Spider-Man"
is one word or two, and "one" may or may not be the number 1. A gold occurs in a text if any reading
of the gold is a run of words in any reading of the text. Articles are ignored, and the gold's last
word may be singular or plural, or have a Korean ending (such as a particle).

The search is repeated after *respelling* both the gold and the text in a standard form. So
"Henry VIII" matches "Henry the Eighth", "J. R. R. Tolkien" matches "JRR Tolkien", and "July 14"
matches "14 July".

An item can have hundreds of aliases, most of which occur in no answer. So quick substring tests
rule most aliases out first, and readings are cached.
"""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

from lm_eval_uspace.matching import cjk_numbers, dates, korean, names, words
from lm_eval_uspace.matching.number_words import NUMBER_WORD, with_digits

Neighbours = tuple[str, str]
"""One occurrence of a gold, as the words before and after it. "" is the text's start or end."""

_Splitting = Literal["usual", "joined only", "also within numbers"]
"""How a text is split at punctuation when it is searched for a certain gold.

- "usual": "it's" is read both as one word ("its") and as two ("it", "s").
- "joined only": "it's" is read only as one word.
- "also within numbers": like "usual", with a further reading in which 2.5 is two words.
"""

_ARTICLES = ("a", "an", "the")
# Two numbers with only a space between them, as in the gold "2 5".
_TWO_NUMBERS = re.compile(r"\d \d")
# A run of three or more letters at the start of a word.
_LONG_WORD = re.compile(r"(?<![a-z\d])[a-z]{3,}")
# Words of a gold that a matching text may lack or spell otherwise, as in "8" for "eighth".
# `_required_letters` must not rely on these.
_RESPELT_WORD = re.compile(
    r"the"  # An article, which is ignored.
    r"|and|minus|hundred|thousand|[mb]illion"  # Parts of a number, as in "two hundred and six".
    r"|first|second|third|\w+th"  # Ordinals.
    r"|[ivxl]+"  # Roman numerals.
    r"|wwi+|world|war"  # "WWII" is also written "World War II".
    rf"|{NUMBER_WORD}"  # Numbers below a hundred.
    # A month's name: its first three letters, and optionally the rest.
    r"|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
    r"(?:\w*(?:ry|ber)"  # The rest of a name that ends in "ry" or "ber", as January and October do.
    r"|ch|il|e|y|ust|t)?"  # The rest of March, April, June, July, August and "Sept".
)
# The fewest letters in a part of a compound: "sea horse" matches "seahorse", but "to go" does not
# match "Togo".
_MIN_LETTERS_PER_PART = 3


class _Reading(NamedTuple):
    """One reading of a text."""

    words: list[str]
    """The words, with an empty word at each end so that every real word has two neighbours."""
    unspaced: str
    """The words written together, for quick substring tests."""


class _Phrase:
    """One reading of a gold.

    Attributes:
        ignored_words: The articles that are dropped, both from the gold and from the text.
        head: All the words but the last.
        last: The last word, which may also occur as a singular or a plural. It is "" if the
            reading has only ignored words. Such a phrase never occurs.
        prefix: The start that all forms of the phrase share, when written without spaces.
    """

    def __init__(self, reading: list[str]) -> None:
        # The A of "vitamin A" is not an article. If it were dropped, any vitamin would match.
        ends_with_a = bool(reading) and reading[-1] == "a"
        self.ignored_words = ("an", "the") if ends_with_a else _ARTICLES
        kept_words = [word for word in reading if word not in self.ignored_words]
        self.head = kept_words[:-1]
        self.last = kept_words[-1] if kept_words else ""
        # A stem is the start that a word shares with its singular and plural: "cit" for "city".
        # If the last word is too short to have a stem, its first letter is used instead.
        self.prefix = "".join(self.head) + (words.stem(self.last) or self.last[:1])

    def occurrences(self, text_words: list[str], text: "SearchableText") -> Iterator[Neighbours]:
        """Yield each occurrence of the phrase in `text_words`, which is a reading of `text`."""
        if not self.last:
            return
        if korean.is_syllable(self.last[-1]):
            yield from self._korean_occurrences(text_words)
            return
        last_forms = words.with_plurals(self.last)
        for singular in words.singulars(self.last):
            # Accept a singular only if the text writes it in lower case. A capitalised word may be
            # another name: "Adam" must not match the gold "Adams".
            if singular in text.lower_case_words:
                last_forms.append(singular)
        forms = [[*self.head, last] for last in last_forms]
        # A compound such as "sea horse" or "seahorse" may be spaced differently in the text.
        compounds = {compound for compound in map("".join, forms) if compound.isalpha()}
        n_phrase_words = len(self.head) + 1
        longest_run = n_phrase_words + 1  # The text may split one word of the phrase in two.

        first_letter = self.prefix[0]
        starts = [index for index, word in enumerate(text_words) if word[:1] == first_letter]
        end_of_text = len(text_words) - 1  # The last word is the padding "".
        for start in starts:
            last_end = min(start + longest_run, end_of_text)
            for end in range(start + 1, last_end + 1):
                run = text_words[start:end]
                is_compound = "".join(run) in compounds and not self._may_join_by_chance(run)
                if run in forms or is_compound:
                    yield text_words[start - 1], text_words[end]

    def _may_join_by_chance(self, run: list[str]) -> bool:
        """Return whether a match that ignores spaces may be a coincidence of short words."""
        # The text "to go" must not match the gold "Togo".
        if any(len(word) < _MIN_LETTERS_PER_PART for word in run):
            return True
        # The text "Togo" must not match the gold "to go". The gold's last word is not checked, so
        # that the text "taekwondo" still matches the gold "tae kwon do".
        return any(len(word) < _MIN_LETTERS_PER_PART for word in self.head)

    def _korean_occurrences(self, text_words: list[str]) -> Iterator[Neighbours]:
        """Yield each occurrence of a phrase that ends in Hangul, and so may have an ending.

        Spaces within a Korean name are optional, so the words are compared without them.
        """
        phrase = "".join([*self.head, self.last])
        for start in range(1, len(text_words) - 1):  # The first and last words are padding.
            if text_words[start][0] != phrase[0]:
                continue
            end = start + 1
            # Add words until the run is as long as the phrase, or the padding "" is reached.
            while len("".join(text_words[start:end])) < len(phrase) and text_words[end]:
                end += 1
            if korean.is_form_of("".join(text_words[start:end]), phrase):
                yield text_words[start - 1], text_words[end]


class _PreparedGold:
    """A gold with all its readings and respellings.

    CJK stands for Chinese, Japanese and Korean.

    Attributes:
        is_empty_without_articles: Whether no word is left once articles are dropped, as for
            "The The" or "?".
        splitting: How a text must be split when it is searched for this gold.
        phrases: The readings.
        with_plain_numbers: The gold with one standard spelling for numbers in names. Both
            "Henry VIII" and "Henry the Eighth" become "Henry nr8".
        with_joined_initials: The gold with its initials written together.
        with_plain_values: The gold with dates written as "14 July", and CJK numerals as digits.
        bare_number: "9" for a gold such as 9개 ("9 pieces"), which is a number with a *counter*,
            the CJK word that says what is counted. None for any other gold.
    """

    def __init__(self, gold: str) -> None:
        # `fold` removes case and accents.
        folded = words.fold(gold)
        gold_words = words.split(folded)
        self.is_empty_without_articles = all(word in _ARTICLES for word in gold_words)

        self.splitting: _Splitting = "usual"
        is_single_letter = len(folded.strip()) == 1 and folded.strip().isalpha()
        if is_single_letter:
            self.splitting = "joined only"  # Otherwise the s of "it's" would match the gold S.
        elif _TWO_NUMBERS.search(folded):
            self.splitting = "also within numbers"  # TriviaQA's golds spell 2.5 as "2 5".

        readings = _number_readings(gold_words)
        joined = words.join_at_punctuation(folded)
        if joined != folded:
            readings += _number_readings(words.split(joined))
        self.phrases = [_Phrase(reading) for reading in readings]
        self.with_plain_numbers = names.with_plain_numbers(gold)
        self.with_joined_initials = names.with_joined_initials(gold)
        self.with_plain_values = _with_plain_values(gold)
        self.bare_number = cjk_numbers.without_counter(self.with_plain_values)


class SearchableText:
    """An answer or a question, which can be searched for golds. Its readings are made on demand."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._folded = words.fold(text)
        self._cached_readings: dict[tuple[_Splitting, tuple[str, ...]], list[_Reading]] = {}

    def find(self, gold: str) -> set[Neighbours]:
        """Return the occurrences of a gold, each as the words before and after it."""
        required = _required_letters(gold)  # A quick test that rules out most aliases.
        if required and required not in self._all_letters:
            return set()

        prepared = _prepared(gold)
        occurrences = self._find_as_spelt(gold)
        gold_has_numbered_name = prepared.with_plain_numbers != gold  # Such as "Henry VIII".
        if gold_has_numbered_name:
            occurrences |= self._with_plain_numbers._find_as_spelt(prepared.with_plain_numbers)

        gold_has_spaced_initials = prepared.with_joined_initials != gold  # "J. R. R. Tolkien"
        text_has_spaced_initials = self._with_joined_initials.text != self.text
        if gold_has_spaced_initials or text_has_spaced_initials:
            joined_gold = prepared.with_joined_initials.strip()  # Joining turns "U. S." into "US ".
            if self._may_match_by_initials(gold, joined_gold):
                occurrences |= self._with_joined_initials._find_as_spelt(joined_gold)

        gold_has_respelt_values = prepared.with_plain_values != gold  # Dates or CJK numerals.
        text_has_respelt_values = self._with_plain_values.text != self.text
        if gold_has_respelt_values or text_has_respelt_values:
            occurrences |= self._with_plain_values._find_as_spelt(prepared.with_plain_values)
        if prepared.bare_number:
            # The text may leave out the gold's counter if the number stands alone: the gold 9월
            # ("month 9") matches the text "9", but not 9일 ("day 9") or "9 apples".
            for before, after in self._with_plain_values._find_as_spelt(prepared.bare_number):
                if _number_stands_alone(next_word=after):
                    occurrences.add((before, after))
        return occurrences

    def _may_match_by_initials(self, gold: str, joined_gold: str) -> bool:
        """Return whether it is safe to search for `joined_gold`, the gold with joined initials.

        The search is unsafe if initials could be confused with an ordinary word.
        """
        is_single_word = " " not in joined_gold
        if is_single_word:
            # A gold such as "Al" is an ordinary name, and must not match the initials "A. L.".
            if joined_gold.istitle():
                return False
            # The text must have the letters in capitals: the gold "U. S." must not match "us".
            if joined_gold.upper() not in self._with_joined_initials.text:
                return False
        # The text must not use the initials as a word: "M. R. James" must not match "Mr James".
        # The joined initials are the words that "MR James" has and "M. R. James" lacks.
        joined_initials = set(joined_gold.split()) - set(gold.split())  # {"MR"}
        initials_as_words = {word.title() for word in joined_initials if len(word) > 1}  # {"Mr"}
        if not initials_as_words:
            return True
        return initials_as_words.isdisjoint(re.findall(r"\w+", self.text))

    def _find_as_spelt(self, gold: str) -> set[Neighbours]:
        """Return the occurrences of a gold, without respelling the gold or the text."""
        prepared = _prepared(gold)
        occurrences: set[Neighbours] = set()
        if prepared.is_empty_without_articles:
            if self._uses_as_name(gold):
                occurrences.add(("", ""))  # One occurrence, whose neighbours are unknown.
            return occurrences
        for phrase in prepared.phrases:
            for reading in self._readings(prepared.splitting, phrase.ignored_words):
                if phrase.prefix in reading.unspaced:
                    occurrences.update(phrase.occurrences(reading.words, self))
        return occurrences

    def _uses_as_name(self, gold: str) -> bool:
        """Return whether a gold with no words other than articles occurs as a name in the text.

        Examples are the note A and the band The The. The name must be capitalised in the text, and
        must not be just the first word of a longer sentence.
        """
        if not any(character.isalnum() for character in gold):
            return False  # A gold such as "?" is not a name.
        name = re.escape(gold.strip().title())
        starts_word = r"(?<![\w-])"  # Rules out "Type-A".
        ends_clause = r"(?=[.,;!)*\"]|\s*$)"  # Punctuation, Markdown's * or the text's end follows.
        not_abbreviation = r"(?!\.\w)"  # Rules out "A.D.".
        at_end_of_clause = f"{starts_word}{name}{ends_clause}{not_abbreviation}"  # "It is A."
        within_sentence = rf"(?<=[a-z] ){name}(?= [a-z])"  # "The note A is used."
        return bool(re.search(f"{at_end_of_clause}|{within_sentence}", self.text))

    def _readings(self, splitting: _Splitting, ignored_words: tuple[str, ...]) -> list[_Reading]:
        """Return the text's readings, without the ignored words."""
        key = (splitting, ignored_words)
        if key in self._cached_readings:
            return self._cached_readings[key]

        joined = words.join_at_punctuation(self._folded)
        word_lists = _number_readings(words.split(joined))
        if splitting != "joined only" and joined != self._folded:
            word_lists += _number_readings(words.split(self._folded))
        if splitting == "also within numbers":
            word_lists.append(re.findall(r"\w+", self._folded))

        readings = []
        for word_list in word_lists:
            kept_words = [word for word in word_list if word not in ignored_words]
            readings.append(_Reading(["", *kept_words, ""], "".join(kept_words)))
        self._cached_readings[key] = readings
        return readings

    @cached_property
    def lower_case_words(self) -> set[str]:
        """The normalised words that the text writes without a capital, and so are not names."""
        uncapitalised = re.findall(r"\b[a-z]\w+", self.text)
        return set(words.plain_words(" ".join(uncapitalised)))

    @cached_property
    def _all_letters(self) -> str:
        """A string that contains the `_required_letters` of every gold that occurs in the text."""
        # "N. A. S. A." must match the gold "NASA", but the readings drop each A as an article.
        letters_as_written = re.sub("[^a-z]+", "", self._folded)
        # The readings can have letters that are not written, such as "and" for "&".
        unspaced_readings = [reading.unspaced for reading in self._readings("usual", _ARTICLES)]
        return " ".join([letters_as_written, *unspaced_readings])

    @cached_property
    def _with_plain_numbers(self) -> "SearchableText":
        """The text with one spelling for the numbers in names, or itself if it has none."""
        return self._respelt(names.with_plain_numbers(self.text))

    @cached_property
    def _with_joined_initials(self) -> "SearchableText":
        """The text with its initials written together, or itself if it has none."""
        return self._respelt(names.with_joined_initials(self.text))

    @cached_property
    def _with_plain_values(self) -> "SearchableText":
        """The text with one spelling for dates and CJK numerals, or itself if it has none."""
        return self._respelt(_with_plain_values(self.text))

    def _respelt(self, text: str) -> "SearchableText":
        return self if text == self.text else SearchableText(text)


@lru_cache(maxsize=32)
def searchable(text: str) -> SearchableText:
    """Return a text prepared for searching. It is cached, since it is searched for many aliases."""
    return SearchableText(text)


@lru_cache(maxsize=2**15)
def _prepared(gold: str) -> _PreparedGold:
    """Return a gold's readings. They are cached, since every model and seed has the same golds."""
    return _PreparedGold(gold)


def _number_stands_alone(next_word: str) -> bool:
    """Return whether the word after a number is absent, or is only a grammatical ending."""
    if next_word == "":  # The number ends the text.
        return True
    if next_word == "で":  # The Japanese です ("is") is split into the words で and す.
        return True
    # A Korean ending such as 입니다 ("is") qualifies, unless it is also a counter, like 일 ("day").
    is_counter = cjk_numbers.starts_with_counter(next_word)
    return korean.is_ending(next_word) and not is_counter


def _with_plain_values(text: str) -> str:
    return dates.with_plain_dates(cjk_numbers.with_numerals_as_digits(text))


def _required_letters(gold: str) -> str:
    """Return a run of letters that every spelling of the gold has, or "" if none is known."""
    if not gold.isascii():  # `_LONG_WORD` knows only the letters a to z.
        return ""
    for word in _LONG_WORD.findall(gold.lower()):
        stem = words.stem(word)  # A short word such as "gas" has an empty stem.
        if stem and not _RESPELT_WORD.fullmatch(word):
            return stem
    return ""


def _number_readings(word_list: list[str]) -> list[list[str]]:
    """Return one or two readings of the words, with spelt-out numbers converted to digits.

    A lone "one" may be a pronoun or a number, so it can give two readings: "one" and "1".
    """
    one_as_word = with_digits(word_list, convert_lone_one=False)
    if "one" in one_as_word:
        one_as_digit = with_digits(word_list, convert_lone_one=True)
        if one_as_digit != one_as_word:
            return [one_as_word, one_as_digit]
    return [one_as_word]
