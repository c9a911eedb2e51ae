"""The argument `shard=I/N`, which splits a run's items over N processes.

Each process writes a file `shard-I-of-N.json` into the folder of each cell that it works on.
Reports read those files to see whether some shards are missing. `uspace score` reads them so that
each shard scores the items that it generated.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run_folder import read_json
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import write_json

T = TypeVar("T")


@dataclass(frozen=True)
class Shard:
    """One process's share of the items: every `count`-th item, starting at `index`.

    The shard is not part of a run's fingerprint, so all shards can write to the same run folder.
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
                f"shard={value} is not valid. Write I/N with I counted from 0: three shards are "
                "0/3, 1/3 and 2/3."
            )
        return cls(int(match["index"]), int(match["count"]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def select(self, items: Sequence[T]) -> Sequence[T]:
        """Return this shard's share of the items."""
        return items[self.index :: self.count]

    def note(self, cell: Cell, ids: Sequence[str], n_items_in_all_shards: int) -> None:
        """Record this shard's item `ids` in its file in the cell's folder."""
        path = cell.path / self._file_name
        record = {"ids": sorted(ids), "whole": n_items_in_all_shards}
        if not path.is_file() or read_json(path) != record:
            write_json(path, record)

    def item_ids_in(self, cell: Cell) -> set[str]:
        """Return the ids of the cell's items that `uspace score` should score in this shard.

        If the shard files for this `count` list each of the cell's items exactly once, each shard
        gets the items that it generated. Otherwise, as when the answers were generated with another
        number of shards, the items are divided anew. Every process shuffles them into the same
        order, so the shards do not overlap.
        """
        ids_by_file = {}
        sharded_ids = []
        for path in cell.path.glob(f"shard-*-of-{self.count}.json"):
            ids_by_file[path.name] = read_json(path)["ids"]
            sharded_ids += ids_by_file[path.name]
        # `planned_ids` lists all of the cell's items, whether answered yet or not. Comparing sorted
        # lists instead of sets also detects an id that is in two shards' files.
        each_id_is_in_one_shard = sorted(sharded_ids) == sorted(cell.planned_ids())
        if each_id_is_in_one_shard:
            # If this shard has no file, it gets no items, as the other shards' files cover all.
            return set(ids_by_file.get(self._file_name, ()))
        return set(self.select(shuffled(cell.planned_ids())))

    @property
    def _file_name(self) -> str:
        return f"shard-{self.index}-of-{self.count}.json"


def sharded_item_count(cells: Sequence[Cell]) -> int:
    """Return how many items all shards of a task have together, or 0 if it was not sharded.

    All `cells` have the same task and seed. There is more than one cell if the shards wrote to
    separate run folders. Each shard's file stores the total under the key `whole`. The files can
    disagree if the shards ran with different values of `--limit`. The largest total then counts.
    """
    total = 0
    for cell in cells:
        for path in cell.path.glob("shard-*-of-*.json"):
            total = max(total, int(read_json(path)["whole"]))
    return total
