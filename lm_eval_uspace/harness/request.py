"""The request that our tasks send to our models through lm-eval, and the answer that comes back.

`UspaceTask` builds a `HarnessRequest` for each item. lm-eval hands those to the model's method
`record_traces`, which returns a `HarnessAnswer` for each. The task then reads its verdicts and
scores from the answers.
"""

from weakref import WeakSet

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

REQUEST_TYPE = "record_traces"
"""The type of our requests. lm-eval calls the model's method of this name.

A custom type avoids two things that lm-eval does with its standard request types. With
`--use_cache`, lm-eval would reuse cached answers even if the model or the seed has changed. With
several processes, it would pad each process's requests with duplicates.
"""

recording_models: "WeakSet[LM]" = WeakSet()
"""The instances of our model classes in this process. Each instance adds itself.

If the set is empty, the user chose a model that records no signals, such as `--model hf`. Our tasks
then raise an error before they build any request.
"""


def refuse_foreign_model(*_args: object) -> None:
    """Raise an error that says that our tasks need one of our model classes."""
    raise UspaceError(
        "The uspace tasks need per-token signals, which this model does not record. Use "
        "--model uspace-hf or uspace-vllm, with the same --model_args, or uspace-api for a server."
    )


# A script may create one of our models, and then run our tasks on a model such as `hf`.
# `recording_models` is then not empty, so the tasks raise no error. To catch this case,
# `refuse_foreign_model` also becomes the `record_traces` method of lm-eval's base class, and
# `_args` receives `self` and the requests. Our model classes override the method.
setattr(LM, REQUEST_TYPE, refuse_foreign_model)


class HarnessRequest(Instance):
    """An lm-eval request for one item's trace. The task sets these attributes after creating it."""

    item: Item
    task: TaskItems
    """The task that the item belongs to."""
    system: str | None
    """The system instruction, if there is one."""

    @property
    def gen_kwargs(self) -> Json:
        """The task's generation settings."""
        return self.args[1]  # `args` is the pair (prompt, generation settings).


class HarnessAnswer(str):
    """The text of an answer without its thinking. `cell` and `item_id` locate its stored trace.

    The class is a string so that lm-eval writes only the answer's text to its sample logs.
    """

    cell: Cell
    item_id: str
    grader: Grader
    table: AnswerTable | None = None
    """The table of all answers to the task, or None if this answer does not hold it.

    Our tasks compute their results in lm-eval filters, such as one for each score. All filters need
    this table, so it is built once and cached on the task's first answer.
    """

    @classmethod
    def from_cell(cls, cell: Cell, item_id: str, grader: Grader) -> "HarnessAnswer":
        """Build the answer from an item's stored trace."""
        answer = cls(cell.read(item_id).answer)
        answer.cell = cell
        answer.item_id = item_id
        answer.grader = grader
        return answer

    def verdict_under(self, rule: str) -> Verdict:
        """Grade the answer by `rule`, which need not be the task's rule, and return the verdict."""
        trace = self.cell.read(self.item_id)
        # `keep=True` also stores the verdict.
        return self.grader.verdict_by_rule(rule, self.cell, trace, keep=True)
