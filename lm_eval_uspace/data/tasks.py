"""The items that one task asks for, whether lm-eval or a command of ours names it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lm_eval_uspace.data.custom import has_ids
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.loading import BENCHMARKS, METADATA_KEYS, item_choice, load_items
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown
from lm_eval_uspace.utils.files import Json


@dataclass(frozen=True, eq=False)
class TaskItems:
    """A task's items, and what a cell notes of them."""

    name: str
    items: Sequence[Item]
    item_set: ItemSet
    grading: str | None = None
    """As `--metadata` names it."""
    chosen_by: Json | None = None
    """The part of `--metadata` that chose the items."""

    @classmethod
    def load(cls, name: str, metadata: Json, benchmark: str | None = None) -> "TaskItems":
        """One of our tasks. Under a name of the user's own, `benchmark` says which it serves."""
        if benchmark is None:
            refuse_unknown([name], [f"uspace_{one}" for one in BENCHMARKS], "--tasks")
        chosen_by = item_choice(metadata)
        items, item_set = load_items(benchmark or name.removeprefix("uspace_"), **chosen_by)
        return cls(name, items, item_set, metadata.get("grading"), chosen_by)

    @cached_property
    def by_id(self) -> dict[str, Item]:
        return {item.id: item for item in self.items}

    @cached_property
    def by_prompt(self) -> dict[str, Item]:
        return {item.prompt: item for item in self.items}

    @cached_property
    def numbers_rows(self) -> bool:
        """Whether it is a user's file without ids, so that its rows are numbered."""
        chosen = self.chosen_by or {}
        return self.name == "uspace_custom" and not has_ids(
            Path(chosen["file"]), chosen.get("columns", {}), chosen.get("encoding")
        )

    def item(self, item_id: str, where: str) -> Item:
        """For an imported answer that names it."""
        if item_id not in self.by_id:
            raise UspaceError(
                f"{where}: {self.name} has no item {item_id!r:.80}; its ids are like "
                f"{self.items[0].id!r}. Choose the items that were answered with --tasks and "
                "--metadata, or remove the line. Nothing was imported."
            )
        return self.by_id[item_id]


def check_metadata(metadata: object) -> None:
    """For our own commands. lm-eval mixes other keys into it."""
    if not isinstance(metadata, dict):
        raise UspaceError("""--metadata must be a JSON object, as in '{"file": "q.csv"}'.""")
    refuse_unknown(metadata, METADATA_KEYS, "--metadata")
