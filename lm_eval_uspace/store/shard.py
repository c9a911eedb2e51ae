"""The argument `shard=I/N`, which splits a run's items over N jobs.

Each job leaves a file `shard-I-of-N.json` in the cells that it fills. Reports read those files to
tell a partial run, and `uspace score` reads them to give each of its own jobs the same share.
"""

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
    """One job's share of the items: every `count`-th item, starting at `index`.

    The shard is not among a run's settings, so all shards fill the same run folder.
    """

    index: int
    count: int

    @classmethod
    def parse(cls, value: object) -> "Shard | None":
        """Parse the value of `shard=`, such as "0/3". Return None if it was not given."""
        if value is None:
            return None
        match = re.fullmatch(r"(?P<index>\d{1,6})/(?P<count>\d{1,6})", str(value).strip())
        if not match or int(match["index"]) >= int(match["count"]):
            raise UspaceError(
                f"shard={value} is not valid. Write I/N with I counted from 0: three jobs are 0/3, "
                "1/3 and 2/3."
            )
        return cls(int(match["index"]), int(match["count"]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def select(self, items: Sequence[T]) -> Sequence[T]:
        """Return this shard's share of the items."""
        return items[self.index :: self.count]

    def note(self, cell: Cell, ids: Sequence[str], whole: int) -> None:
        """Record in the cell that this shard answers `ids`, out of `whole` items in all shards."""
        path = cell.path / self._file_name
        record = {"ids": sorted(ids), "whole": whole}
        if not path.is_file() or read_json(path) != record:
            write_json(path, record)

    def ids_in(self, cell: Cell) -> set[str]:
        """Return the ids of this shard's share of a stored cell.

        If the same number of shards generated exactly the cell's items, the share is what this
        shard generated. Otherwise the items are divided anew, in a fixed pseudo-random order.
        """
        ids_by_file = {}
        sharded_ids = []
        for path in cell.path.glob(f"shard-*-of-{self.count}.json"):
            ids_by_file[path.name] = read_json(path)["ids"]
            sharded_ids += ids_by_file[path.name]
        if sorted(sharded_ids) == sorted(cell.planned()):
            return set(ids_by_file.get(self._file_name, ()))
        return set(self.select(shuffled(cell.planned())))

    @property
    def _file_name(self) -> str:
        return f"shard-{self.index}-of-{self.count}.json"


def sharded_item_count(cells: Sequence[Cell]) -> int:
    """Return how many items all shards of a task have together, or 0 if it was not sharded.

    `cells` are the parts of one task and seed. If their records disagree, the largest counts.
    """
    total = 0
    for cell in cells:
        for path in cell.path.glob("shard-*-of-*.json"):
            total = max(total, int(read_json(path)["whole"]))
    return total
