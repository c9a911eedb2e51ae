"""`shard=I/N`: one job's share of the items."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.store.cell import Cell, read_json
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_json

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """Every N-th item, from the I-th on. It is no setting, so all shards make one run."""

    index: int
    count: int

    @classmethod
    def parse(cls, given: object) -> "Shard | None":
        if given is None:
            return None
        parts = re.fullmatch(r"(\d{1,6})/(\d{1,6})", str(given).strip())
        if not parts or int(parts[1]) >= int(parts[2]):
            raise UspaceError(
                f"shard={given} is not valid. Write I/N with I counted from 0: three jobs are 0/3, "
                "1/3 and 2/3."
            )
        return cls(int(parts[1]), int(parts[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def of(self, items: Sequence[T]) -> Sequence[T]:
        return items[self.index :: self.count]

    def note(self, cell: Cell, ids: Sequence[str], whole: int) -> None:
        """So that a report can tell that the cell holds a part of `whole` items."""
        path = cell.path / f"shard-{self.index}-of-{self.count}.json"
        record = {"ids": sorted(ids), "whole": whole}
        if not path.is_file() or read_json(path) != record:
            write_json(path, record)

    def ids_in(self, cell: Cell) -> set[str]:
        """Its share of a stored cell: what it generated there, if the same shards made the cell."""
        noted = {
            p.name: read_json(p)["ids"] for p in cell.path.glob(f"shard-*-of-{self.count}.json")
        }
        if sorted(id_ for ids in noted.values() for id_ in ids) == sorted(cell.planned()):
            return set(noted.get(f"shard-{self.index}-of-{self.count}.json", ()))
        return set(self.of(shuffled(cell.planned())))


def whole_of(cells: Sequence[Cell]) -> int:
    """How many items all the shards of these cells have together. 0 if there were none."""
    paths = (path for cell in cells for path in cell.path.glob("shard-*-of-*.json"))
    return max((int(read_json(path)["whole"]) for path in paths), default=0)
