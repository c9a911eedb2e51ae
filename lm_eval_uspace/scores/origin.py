"""Scores that remember their answer, so that a gate can tell where it does not hold."""

from dataclasses import dataclass

from lm_eval_uspace.files import Json


@dataclass(frozen=True)
class Origin:
    """What answered, and to which text."""

    model: str
    settings: Json
    """As a run's manifest has them."""
    asked: str


class Scores(dict[str, float]):
    """An ordinary dict by name. A copy of it forgets the rest."""

    is_finished = True
    origin: Origin | None = None
