"""What our task asks of our model, and what it gets back."""

from functools import cached_property
from weakref import WeakSet

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.registry import absent_scores, score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.errors import UspaceError

# lm-eval calls the model's method of this name. With a request type of our own, --use_cache
# (which ignores model and seed) never sees these requests, and no process pads them.
REQUEST_TYPE = "record_traces"

recording_models: "WeakSet[LM]" = WeakSet()


def refuse_foreign_model(*_args: object) -> None:
    raise UspaceError(
        "The uspace tasks need per-token signals, which this model does not record. Use "
        "--model uspace-hf or uspace-vllm, with the same --model_args, or uspace-api for a server."
    )


setattr(LM, REQUEST_TYPE, refuse_foreign_model)


class HarnessRequest(Instance):
    """lm-eval's request for one item's trace."""

    item: Item
    task: TaskItems
    system: str | None


class HarnessAnswer(str):
    """The answer without its thinking, which is all that lm-eval logs, and the way to its trace."""

    cell: Cell
    item_id: str
    grader: Grader
    forced: bool | None
    """None in a run without `think_budget`."""
    question: str
    """A hash of its question, which other items may share."""
    absent: dict[str, str]
    """Why it lacks a score, by the score's name."""

    @classmethod
    def of(cls, cell: Cell, item_id: str, grader: Grader) -> "HarnessAnswer":
        trace = cell.read(item_id)
        response = cls(trace.answer)
        response.forced = bool(trace.forced) if cell.run.settings.think_budget else None
        response.cell, response.item_id, response.grader = cell, item_id, grader
        response.absent, response.question = absent_scores(trace), trace.item.identity
        return response

    @cached_property
    def judged(self) -> tuple[Verdict, dict[str, float]]:
        """Graded once, however many filters ask."""
        trace = self.cell.read(self.item_id)
        return self.grader.verdict(self.cell, trace, keep=True), score(trace)

    def under(self, rule: str) -> Verdict:
        return self.grader.under(rule, self.cell, self.cell.read(self.item_id), keep=True)
