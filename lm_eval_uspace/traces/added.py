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
    def start(
        cls,
        cell: Cell,
        method: str,
        *,
        scores: list[str],
        settings: dict[str, Any],
        cost: dict[str, int],
    ) -> "Added":
        """Make these settings the ones that reports show for the method."""
        fields: dict[str, Any] = {"scores": scores, "settings": settings, "cost": cost}
        path = cell.path / "added" / method / digest(settings)[:12]
        for target in (path / "method.json", path.parent / "current.json"):
            write_json(target, fields)
        return cls(path, method, **fields)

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
    found = []
    for current in sorted(cell.path.glob("added/*/current.json")):
        fields = read_json(current)
        path = current.parent / digest(fields["settings"])[:12]
        found.append(Added(path, current.parent.name, **fields))
    return found
