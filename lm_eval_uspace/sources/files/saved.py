"""What a reader of saved generations gives."""

from dataclasses import dataclass, field

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.logs import LoggedItem
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.utils.files import Json

IMPORTED = "imported"
"""The shelf on which a cell notes what each trace was made from."""
FORMATS = (
    "`uspace import` reads saved chat completions, a batch's output, the samples_*.jsonl that "
    "lm-eval's --log_samples writes, and the U-Space authors' trace files."
)


@dataclass
class SavedAnswers:
    """One model's answers to one task under one seed."""

    kind: str
    """Of the files: `TRACES`, `COMPLETIONS` or `SAMPLES`."""
    model: str
    task: TaskItems
    """It has no `items` unless it is one of ours."""
    seed: int
    answers: list[ItemCompletion] = field(default_factory=list)
    failed: list[Item] = field(default_factory=list)
    """The items that were asked for, and have no answer in the files."""
    is_batch: bool = False
    """Whether it is a batch's output, whose failed requests may be in another file."""
    model_args: Json = field(default_factory=dict)
    """What the files themselves say of the model. --model_args win over it."""
    gen_kwargs: Json = field(default_factory=dict)
    results: Json = field(default_factory=dict)
    """For logged samples, lm-eval's results file."""
    logged: dict[str, LoggedItem] = field(default_factory=dict)
    """For logged samples, by item id: they hold the task's own verdicts."""
