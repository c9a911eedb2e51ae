"""The items of our tasks, for answers that name them by id."""

from functools import cached_property
from pathlib import Path

from lm_eval_uspace.data.custom import has_ids
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.loading import BENCHMARKS, METADATA_KEYS, item_choice, load_items
from lm_eval_uspace.errors import UspaceError, refuse_unknown
from lm_eval_uspace.files import Json


class Tasks:
    """The items of our tasks, each loaded once.

    Args:
        only: The one task that `--tasks` names, if any.
        metadata: Chooses the items, as for `lm_eval`.
    """

    def __init__(self, only: str | None, metadata: Json) -> None:
        if not isinstance(metadata, dict):
            raise UspaceError("""--metadata must be a JSON object, as in '{"file": "q.csv"}'.""")
        refuse_unknown(metadata, METADATA_KEYS, "--metadata")
        self.only, self.chosen_by = only, item_choice(metadata)
        self.grading: str | None = metadata.get("grading")
        self._loaded: dict[str, tuple[dict[str, Item], ItemSet]] = {}

    def items(self, task: str) -> dict[str, Item]:
        if task not in self._loaded:
            refuse_unknown([task], [f"uspace_{name}" for name in BENCHMARKS], "--tasks")
            items, item_set = load_items(task.removeprefix("uspace_"), **self.chosen_by)
            self._loaded[task] = {item.id: item for item in items}, item_set
        return self._loaded[task][0]

    def item_set(self, task: str) -> ItemSet:
        self.items(task)
        return self._loaded[task][1]

    @cached_property
    def numbers_rows(self) -> bool:
        """Whether the one task is a user's file without ids, so that its rows are numbered."""
        chosen = self.chosen_by
        return self.only == "uspace_custom" and not has_ids(
            Path(chosen["file"]), chosen.get("columns", {}), chosen.get("encoding")
        )

    def item(self, task: str, item_id: str, where: str) -> Item:
        items = self.items(task)
        if item_id not in items:
            raise UspaceError(
                f"{where}: {task} has no item {item_id!r:.80}; its ids are like "
                f"{next(iter(items))!r}. Choose the items that were answered with --tasks and "
                "--metadata, or remove the line. Nothing was imported."
            )
        return items[item_id]
