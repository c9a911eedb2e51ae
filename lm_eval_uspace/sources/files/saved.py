"""`SavedAnswers`, the common result of the readers of the files that `uspace import` takes."""

from dataclasses import dataclass, field

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.logs import LoggedItem
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.utils.files import Json

IMPORTED = "imported"
"""The kind of artifact in which a cell records which saved answer each trace was made from."""
FORMATS = (
    "`uspace import` reads saved chat completions, a batch's output, the samples_*.jsonl that "
    "lm-eval's --log_samples writes, and the U-Space authors' trace files."
)
"""A sentence for error messages about files that cannot be read."""


@dataclass
class SavedAnswers:
    """One model's answers to one task under one seed."""

    kind: str
    """The kind of file that they came from: `TRACES`, `COMPLETIONS` or `SAMPLES`."""
    model: str
    task: TaskItems
    """The task. Its `items` are loaded only for our own tasks, and are empty for any other."""
    seed: int
    answers: list[ItemCompletion] = field(default_factory=list)
    failed: list[Item] = field(default_factory=list)
    """The items that were asked for, and have no answer in the files."""
    is_batch: bool = False
    """Whether they are the output of a batch API, whose failed requests may be in another file."""
    model_args: Json = field(default_factory=dict)
    """The model arguments that the files state. The user's `--model_args` override them."""
    gen_kwargs: Json = field(default_factory=dict)
    """The sampling, budget and stop strings that the files state."""
    results: Json = field(default_factory=dict)
    """For logged samples, lm-eval's results file."""
    logged: dict[str, LoggedItem] = field(default_factory=dict)
    """For logged samples, each item's log entry by its id. It has the task's own verdicts."""
