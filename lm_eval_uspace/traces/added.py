"""Scores that `uspace score` adds to a cell, under `added/<method>/<settings' hash>/`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import digest, write_json
from lm_eval_uspace.traces.cell import Cell, file_stem, read_json

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Added:
    """One method under one set of settings. Values under other settings are kept beside it."""

    path: Path
    method: str
    scores: list[str]
    """The names of the scores that the method gives."""
    settings: dict[str, Any]
    cost: dict[str, int]
    """Per item: further `passes`, further `samples`, and `labels` (1 if it is supervised)."""

    @classmethod
    def of(cls, cell: Cell, method: str, **fields: Any) -> "Added":
        """Takes `scores`, `settings` and `cost`, and writes nothing."""
        return cls(cell.path / "added" / method / digest(fields["settings"])[:12], method, **fields)

    def start(self) -> "Added":
        """Make these settings the ones that reports show for the method."""
        fields = {"scores": self.scores, "settings": self.settings, "cost": self.cost}
        for target in (self.path / "method.json", self.path.parent / "current.json"):
            write_json(target, fields)
        return self

    def write(self, item_id: str, values: dict[str, float | None], **counts: int) -> None:
        """None marks a score that is undefined for this item. `counts` are summed in reports."""
        record = {"id": item_id, "values": values, "counts": counts}
        write_json(self.path / "items" / f"{file_stem(item_id)}.json", record)

    def records(self) -> dict[str, dict[str, Any]]:
        """By item id, what `write` stored: `values` and `counts`."""
        records = {}
        for path in sorted(self.path.glob("items/*.json")):
            try:
                record = read_json(path)
                records[record["id"]] = record
            except (UspaceError, KeyError, TypeError):
                logger.warning("%s is damaged and left out. `uspace score` makes it again.", path)
        return records


def added_scores(cell: Cell) -> list[Added]:
    """Each method that was added to the cell, under its latest settings."""
    paths = sorted(cell.path.glob("added/*/current.json"))
    return [Added.of(cell, path.parent.name, **read_json(path)) for path in paths]
