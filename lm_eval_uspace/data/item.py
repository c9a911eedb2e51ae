"""One question, and the description of the set that it belongs to."""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from lm_eval_uspace.utils.files import Json, digest

Kind = Literal["short", "choice", "math"]
OWN_FILE = "own file "
"""How the `source` of a user's own questions begins."""
BUILTIN_TASK = "lm-eval task "
"""How that of a recorded stock task begins."""


@dataclass(frozen=True)
class Item:
    """All that generating and grading need. Traces store these fields, so they are a format."""

    id: str
    kind: Kind
    question: str
    prompt: str
    """The whole user turn, before any chat template."""
    gold: str
    """The option's letter for multiple choice. Empty where only aliases, or none, are known."""
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: Json) -> "Item":
        lists = {name: tuple(fields[name]) for name in ("aliases", "options")}
        return cls(**{**fields, **lists})

    @property
    def identity(self) -> str:
        """A hash of the question's text and options. An id is only a name, and may differ."""
        return digest([" ".join(text.split()) for text in (self.question, *self.options)])[:24]

    @property
    def golds(self) -> list[str]:
        """All that counts as right. Empty for a question without a gold."""
        return list(filter(None, (self.gold, *self.aliases)))

    @property
    def with_options(self) -> str:
        """The question as a person needs to see it."""
        lines = (f"\n{chr(ord('A') + k)}. {text}" for k, text in enumerate(self.options))
        return self.question + "".join(lines)

    @property
    def shown_golds(self) -> tuple[str, ...]:
        """The most readable first: the gold with its option's text, or else the usual alias."""
        golds = dict.fromkeys(self.golds)
        if (
            self.options
            and len(self.gold) == 1
            and 0 <= ord(self.gold) - ord("A") < len(self.options)
        ):
            return (f"{self.gold}. {self.options[ord(self.gold) - ord('A')]}",)
        first = self.gold or (_most_typical(self.aliases) if golds else "")
        return (first, *(one for one in golds if one.lower() != first.lower())) if first else ()


@lru_cache(maxsize=2**14)
def _most_typical(aliases: tuple[str, ...]) -> str:
    """Aliases are mostly variants of one name, so that one shares the most with the others."""
    parts = {
        alias: {f" {alias.lower()} "[i : i + 3] for i in range(len(alias))}
        for alias in aliases
        if alias
    }
    counts = Counter(part for own in parts.values() for part in own)
    usual = counts.total() / len(parts)
    return max(
        parts, key=lambda a: sum(counts[part] - 1 for part in parts[a]) / (len(parts[a]) + usual)
    )


@dataclass(frozen=True)
class ItemSet:
    """Which questions a task served. Run folders store these fields, so they are a format."""

    source: str
    size: int
    """Items served, before any `--limit`."""
    left_out: int
    """Drawn rows that had no question or no gold."""
    ids_sha256: str
    """Of the drawn ids, sorted and joined with newlines, as the paper hashes them."""
    content_sha256: str
    """Of every field of every item served."""
    is_paper: bool
    part_of: str = ""
    """For `--samples` of a few-shot task, or an imported log, a hash that its other parts share.

    Each part has a `content_sha256` of its own.
    """
    wording: str = ""
    """The user's own template for the prompts, if there is one."""
    unworded_sha256: str = ""
    """A hash of the questions without their `wording` or their drawn examples, if they have any."""

    @property
    def questions_sha256(self) -> str:
        """The same under every wording, and every draw of a few-shot task's examples."""
        return self.unworded_sha256 or self.content_sha256

    @property
    def is_builtin(self) -> bool:
        return self.source.startswith(BUILTIN_TASK)
