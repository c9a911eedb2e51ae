"""`TaskItems`: a task's name together with its loaded items.

A task has this form under both the `lm_eval` command and the `uspace` commands. The name comes from
`--tasks`, and the settings that choose the items come from `--metadata`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from lm_eval_uspace.data.item import OWN_FILE_PREFIX, Item, ItemSet
from lm_eval_uspace.data.loading import BENCHMARKS, METADATA_KEYS, item_settings, load_items
from lm_eval_uspace.data.question_columns import QuestionTable
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json


@dataclass(frozen=True, eq=False)
class TaskItems:
    """A task's items, with the facts about them that are stored beside their answers."""

    name: str
    items: Sequence[Item]
    item_set: ItemSet
    """A summary of the items: where they came from, how many there are, and their hashes."""
    grading: str | None = None
    """The grading rule that `--metadata` names, if any."""
    item_metadata: Json | None = None
    """The part of `--metadata` that chose the items, such as {"file": "/data/q.csv"}.

    It is None if the task was not made by `load`, as for a built-in task.
    """

    @classmethod
    def load(cls, name: str, metadata: Json, benchmark: str | None = None) -> "TaskItems":
        """Load one of our tasks.

        Args:
            name: The task's name, such as `uspace_triviaqa`.
            metadata: The value of `--metadata`.
            benchmark: The dataset to load, such as `triviaqa`. The default is `name` without
                `uspace_`. Our lm-eval task class passes the dataset explicitly, because a user's
                task YAML file can give the task any name.
        """
        if benchmark is None:
            our_tasks = [f"uspace_{benchmark_name}" for benchmark_name in BENCHMARKS]
            refuse_unknown_keys([name], known=our_tasks, where="--tasks")
        item_metadata = item_settings(metadata)
        items, item_set = load_items(benchmark or name.removeprefix("uspace_"), **item_metadata)
        return cls(
            name, items, item_set, grading=metadata.get("grading"), item_metadata=item_metadata
        )

    @cached_property
    def by_id(self) -> dict[str, Item]:
        """The items by their ids."""
        return {item.id: item for item in self.items}

    @cached_property
    def _by_message_texts(self) -> dict[tuple[str, ...], Item]:
        """The items by the texts of their messages: any earlier chat turns, and then the prompt."""
        items = {}
        for item in self.items:
            earlier_texts = [message["content"] for message in item.history]
            items[(*earlier_texts, item.prompt)] = item
        return items

    def find_by_messages(self, messages: Sequence[Json]) -> Item | None:
        """Return the item that matches the messages of a saved chat request, or None if none does.

        The request must end with the exact texts of the item's messages, in the task's wording.
        Roles are not compared. The request may begin with extra messages, such as a system
        instruction or few-shot examples. If several items match, the one with the most messages is
        returned.
        """
        texts = tuple(message["content"] for message in messages)
        # Try all the messages first, then all but the first message, and so on.
        for start in range(len(texts)):
            item = self._by_message_texts.get(texts[start:])
            if item:
                return item
        return None

    @cached_property
    def has_row_number_ids(self) -> bool:
        """Whether the ids are only row numbers, as in a user's file that has no `id` column."""
        is_users_file = self.item_set.source.startswith(OWN_FILE_PREFIX)
        if not is_users_file:
            return False
        # The items do not record where their ids came from, so the file is opened again.
        settings = self.item_metadata or {}  # Set by `load`. The `or {}` is for the type checker.
        questions = QuestionTable.open(
            Path(settings["file"]),
            names=settings.get("columns", {}),
            encoding=settings.get("encoding"),
            prompt=settings.get("prompt"),
        )
        return questions.id_column is None

    def item(self, item_id: str, where: str) -> Item:
        """Return the item with this id, or raise an error if there is none.

        The id comes from a file of saved answers that is being imported. `where` names that file
        and the line, for the error message.
        """
        if item_id not in self.by_id:
            shortened_id = repr(item_id)[:80]
            raise UspaceError(
                f"{where}: {self.name} has no item {shortened_id}; its ids are like "
                f"{self.items[0].id!r}. Use --tasks and --metadata to select the items that this "
                "file answers, or remove the line. Nothing was imported."
            )
        return self.by_id[item_id]


def check_metadata(metadata: object) -> None:
    """Raise an error unless `--metadata` is an object with only the keys that we know.

    Only the `uspace` commands call this. Under `lm_eval`, the metadata has further keys that
    lm-eval itself adds.
    """
    if not isinstance(metadata, dict):
        raise UspaceError("""--metadata must be a JSON object, as in '{"file": "q.csv"}'.""")
    refuse_unknown_keys(metadata, METADATA_KEYS, "--metadata")
