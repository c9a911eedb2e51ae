"""Keep `uspace import` from overwriting an answer, and from importing the same one twice.

An imported answer cannot be generated again, so it must never be overwritten. For each trace the
cell therefore keeps an *import record*: an artifact whose key is a hash of the saved answer. That
tells a repeated import of the same answer from an import of a different one.
"""

from collections.abc import Callable

from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND, SavedAnswers, answer_key
from lm_eval_uspace.sources.source import AnswerRequest, ReusePolicy
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.settings import (
    Setup,
)
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


class ImportRecords(ReusePolicy):
    """The reuse policy for imports: a trace is reused only for the saved answer it came from.

    `saved` has the answers that are being imported. `read_answer` returns a request's saved answer,
    in the form that becomes its trace.
    """

    def __init__(
        self, saved: SavedAnswers, read_answer: Callable[[Setup, AnswerRequest], ItemCompletion]
    ) -> None:
        self.saved = saved
        self.saved_by_id = {spooled.item_id: spooled for spooled in saved.answers}
        self.read_answer = read_answer

    def refuse_conflicts(self, setup: Setup, cell: Cell) -> None:
        """Raise an error if importing into this cell would replace an answer. Write nothing."""
        for item_id, spooled in self.saved_by_id.items():
            trace = cell.find(item_id)
            if trace:
                request = AnswerRequest(self.saved.read(spooled).item, cell.task, cell.seed, cell)
                self.accepts(setup, request, cell, trace)  # Called only for the error it may raise.

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a stored trace can stand for the saved answer to this request.

        If it can, and it lies in another cell, the request's own cell gets the import record.

        Raises:
            UspaceError: If importing the answer would replace a different one.
        """
        has_same_prompt = super().accepts(setup, request, cell, trace)
        # An import asks for the items that its files answer, and for those whose request failed or
        # got lost. Only the first kind is in `saved_by_id`. For the second there is nothing to
        # import, so an earlier import's trace serves if it has the same prompt.
        if request.item.id not in self.saved_by_id:
            return has_same_prompt
        answer = self.read_answer(setup, request)
        # A "void" answer is a refusal or a broken one. A real answer to the same prompt stands for
        # it. A real answer to another prompt is a conflict, like any other below.
        if answer.completion.is_void and not trace.is_void and has_same_prompt:
            return True

        record = _import_record(cell, answer)
        is_target_cell = request.cell is not None and cell.path == request.cell.path
        is_same_answer = bool(record.read())  # A record of another answer has another key.
        if is_same_answer and has_same_prompt:
            if request.cell and not is_target_cell:  # The trace is about to be copied.
                _import_record(request.cell, answer).write(self._record_fields(answer.item.id))
            return True
        was_imported = record.path.exists()  # The file exists whichever answer it records.
        # Only a real answer that was imported into this very cell is protected. Any other trace is
        # just not reused, and the saved answer is imported anew.
        if is_target_cell and was_imported and not trace.is_void:
            raise UspaceError(
                f"{answer.where}: {cell.path} has another answer to item {answer.item.id}, "
                "which is kept. Import this one with another --seed, or another run_dir in "
                "--model_args."
            )
        return False

    def write(self, setup: Setup, request: AnswerRequest) -> None:
        """Record in the request's cell which saved answer its trace is made from."""
        assert request.cell
        record = _import_record(request.cell, self.read_answer(setup, request))
        record.write(self._record_fields(request.item.id))

    def _record_fields(self, item_id: str) -> Json:
        """Return the contents of an item's import record.

        For one of lm-eval's logs they include a hash of the question, so that a report can find
        repeated questions. The item's prompt would not show a repeat, since it also holds the
        few-shot examples.
        """
        fields: Json = {"id": item_id}
        logged = self.saved.logged.get(item_id)
        if logged:
            fields["question"] = logged.question
        return fields


def _import_record(cell: Cell, answer: ItemCompletion) -> Artifact:
    """Return the artifact which says that the cell's trace was made from this saved answer."""
    return cell.artifact(IMPORT_RECORD_KIND, answer.item.id, answer_key(answer))
