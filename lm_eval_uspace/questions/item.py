"""One question, and the description of the set that it belongs to."""

from dataclasses import dataclass

from lm_eval_uspace.files import Json
from lm_eval_uspace.grading.rules import Gold, Kind, Verdict, apply_rule

OWN_FILE = "own file "
"""How the `source` of a user's own questions begins."""
STOCK_TASK = "lm-eval task "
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
    """The option's letter for multiple choice. Empty where only aliases are known."""
    aliases: tuple[str, ...] = ()
    options: tuple[str, ...] = ()

    @classmethod
    def from_dict(cls, fields: Json) -> "Item":
        lists = {name: tuple(fields[name]) for name in ("aliases", "options")}
        return cls(**{**fields, **lists})

    def grade(self, text: str, rule: str = "paper") -> Verdict:
        answers = list(filter(None, (self.gold, *self.aliases)))
        return apply_rule(rule, text, Gold(self.kind, answers, len(self.options)))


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

    @property
    def is_stock(self) -> bool:
        return self.source.startswith(STOCK_TASK)
