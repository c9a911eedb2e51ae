"""`Item`, which is one question, and `ItemSet`, which describes all the questions of a task.

Run folders store the fields of both classes, so renaming a field changes the stored format.
"""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from lm_eval_uspace.utils.files import Json, digest

Kind = Literal["short", "choice", "math"]
"""How a question is answered: with a short text, an option's letter or a formula."""
OWN_FILE_PREFIX = "own file "
"""The start of `ItemSet.source` for a user's own questions."""
BUILTIN_TASK_PREFIX = "lm-eval task "
"""The start of `ItemSet.source` for a built-in task."""


@dataclass(frozen=True)
class Item:
    """One question, with all that is needed to generate an answer and to grade it."""

    id: str
    kind: Kind
    question: str
    prompt: str
    """The whole user turn, before any chat template."""
    gold: str
    """The option's letter for multiple choice. Empty where only aliases, or none, are known."""
    aliases: tuple[str, ...] = ()
    """Other answers that count as right."""
    options: tuple[str, ...] = ()
    """The texts of the options A, B, C and so on, for multiple choice."""

    @classmethod
    def from_dict(cls, fields: Json) -> "Item":
        """Return the item that was stored as JSON, where its tuples became lists."""
        tuples: Json = {"aliases": tuple(fields["aliases"]), "options": tuple(fields["options"])}
        return cls(**(fields | tuples))

    @property
    def identity(self) -> str:
        """A hash of the question and its options that ignores white space.

        The id is left out, since one question can have different ids in different files.
        """
        texts = [" ".join(text.split()) for text in (self.question, *self.options)]
        return digest(texts)[:24]

    @property
    def golds(self) -> list[str]:
        """Every answer that counts as right. The list is empty for a question without a gold."""
        return [gold for gold in (self.gold, *self.aliases) if gold]

    @property
    def with_options(self) -> str:
        """The question followed by its lettered options, to show to a person."""
        lines = [self.question]
        for index, option in enumerate(self.options):
            letter = chr(ord("A") + index)
            lines.append(f"{letter}. {option}")
        return "\n".join(lines)

    @property
    def shown_golds(self) -> tuple[str, ...]:
        """The golds to show to a person, with the most readable one first.

        For multiple choice, that is the letter with its option's text. If only aliases are known,
        the most typical alias comes first.
        """
        if len(self.gold) == 1:
            option_index = ord(self.gold) - ord("A")
            if 0 <= option_index < len(self.options):
                return (f"{self.gold}. {self.options[option_index]}",)

        distinct_golds = list(dict.fromkeys(self.golds))
        if not distinct_golds:
            return ()
        first = self.gold if self.gold else _most_typical(self.aliases)
        others = [gold for gold in distinct_golds if gold.lower() != first.lower()]
        return (first, *others)


@lru_cache(maxsize=2**14)
def _most_typical(aliases: tuple[str, ...]) -> str:
    """Return the alias that has the most in common with the others.

    Aliases are mostly variants of one name, so this tends to be the name itself. What they have
    in common is measured in trigrams, which are runs of three characters.
    """
    trigrams_by_alias = {alias: _trigrams(alias) for alias in aliases if alias}
    aliases_with_trigram: Counter[str] = Counter()
    for trigrams in trigrams_by_alias.values():
        aliases_with_trigram.update(trigrams)
    mean_size = aliases_with_trigram.total() / len(trigrams_by_alias)

    def typicality(alias: str) -> float:
        trigrams = trigrams_by_alias[alias]
        shared_with_others = sum(aliases_with_trigram[trigram] - 1 for trigram in trigrams)
        # Dividing by the alias's size alone would favour fragments, so the mean size is added.
        return shared_with_others / (len(trigrams) + mean_size)

    return max(trigrams_by_alias, key=typicality)


def _trigrams(text: str) -> set[str]:
    padded = f" {text.lower()} "
    return {padded[start : start + 3] for start in range(len(text))}


@dataclass(frozen=True)
class ItemSet:
    """A record of which questions a task served, by which two runs can be compared."""

    source: str
    """Where the questions came from, such as a pinned download or a user's file."""
    size: int
    """The number of items served, before any `--limit`."""
    left_out: int
    """The number of drawn rows that had no question or no gold."""
    ids_sha256: str
    """The hash of the drawn ids, sorted and joined with newlines, as the paper hashes them."""
    content_sha256: str
    """The hash of every field of every item served."""
    is_paper: bool
    """Whether these are exactly the items that the paper used."""
    part_of: str = ""
    """A hash that is shared by all parts of one set of questions, or "" if this set is whole.

    Parts arise from `--samples` of a few-shot task, and from imported logs. Each part has a
    `content_sha256` of its own.
    """
    wording: str = ""
    """The user's own template for the prompts, if there is one."""
    unworded_sha256: str = ""
    """The hash of the questions without their `wording` or few-shot examples, if they have any."""

    @property
    def questions_sha256(self) -> str:
        """A hash of the questions that is the same under any wording and any few-shot examples."""
        return self.unworded_sha256 or self.content_sha256

    @property
    def is_builtin(self) -> bool:
        """Whether the questions are those of a built-in lm-eval task."""
        return self.source.startswith(BUILTIN_TASK_PREFIX)
