"""Keep `uspace import` from overwriting an answer, and from importing the same one twice.

A *saved answer* is an answer in the files that are being imported. We cannot generate it again, so
once imported it must never be overwritten, unless it is void. For each trace the cell therefore
keeps an *import record*: a file that is named after the item, and contains a hash of the saved
answer. A later import compares this hash to find out whether it brings the same answer again.
"""

from collections.abc import Callable

from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import IMPORT_RECORD_KIND, SavedAnswers, answer_key
from lm_eval_uspace.sources.source import AnswerRequest, ReusePolicy
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


class ImportRecords(ReusePolicy):
    """The reuse policy for imports: a trace is reused only for the saved answer it came from.

    Args:
        saved: The answers that are being imported. `saved.answers` holds only a small handle for
            each answer, and `saved.read(handle)` loads the answer from a temporary file.
        read_answer: Returns the saved answer to a request, ready to be turned into a trace.
    """

    def __init__(
        self, saved: SavedAnswers, read_answer: Callable[[Setup, AnswerRequest], ItemCompletion]
    ) -> None:
        self.saved = saved
        self.handle_by_id = {handle.item_id: handle for handle in saved.answers}
        self.read_answer = read_answer

    def refuse_conflicts(self, setup: Setup, cell: Cell) -> None:
        """Raise an error if importing into this cell would replace an answer. Write nothing."""
        for item_id, handle in self.handle_by_id.items():
            trace = cell.find(item_id)
            if trace:
                request = AnswerRequest(self.saved.read(handle).item, cell.task, cell.seed, cell)
                # This is called only for the error that it may raise. It writes no record, because
                # the trace is already in the request's own cell.
                self.accepts(setup, request, cell, trace)

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a stored trace can be reused instead of importing the request's answer.

        The trace is stored in `cell`. The import goes into the *target cell*, `request.cell`.

        Side effect: if the trace is in another cell and was made from the same saved answer, an
        import record is written to the target cell, because the caller will copy the trace there.

        Raises:
            UspaceError: If importing the answer would replace a different one.
        """
        # The base class only compares the trace's prompt with the request's.
        has_same_prompt = super().accepts(setup, request, cell, trace)
        if request.item.id not in self.handle_by_id:
            # The imported files have no answer to this item, so there is nothing to conflict with.
            return has_same_prompt
        answer = self.read_answer(setup, request)
        # A void answer (refused or broken off) never replaces a real answer to the same prompt.
        trace_has_answer = not trace.is_void
        if answer.completion.is_void and trace_has_answer and has_same_prompt:
            return True

        record = _import_record(cell, answer)
        trace_was_imported = record.path.exists()
        is_same_answer = bool(record.read())  # False if the file is absent or has another hash.
        target_cell = request.cell
        trace_is_in_target = target_cell is not None and cell.path == target_cell.path
        # The answer's hash does not cover the prompt, so the prompt must be compared as well.
        if is_same_answer and has_same_prompt:
            if target_cell and not trace_is_in_target:
                _import_record(target_cell, answer).write(self._record_fields(answer.item.id))
            return True
        # An imported answer would be lost for good, whereas one of our own can be generated again.
        is_irreplaceable = trace_was_imported and trace_has_answer
        if trace_is_in_target and is_irreplaceable:  # The import would overwrite this trace.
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
        """Return the contents of an item's import record."""
        fields: Json = {"id": item_id}
        log_entry = self.saved.logged.get(item_id)  # None unless from lm-eval's `--log_samples`.
        if log_entry:
            # `question` is a hash of the question alone. A report needs it to find repeated
            # questions, since their prompts can differ in their few-shot examples.
            fields["question"] = log_entry.question
        return fields


def _import_record(cell: Cell, answer: ItemCompletion) -> Artifact:
    """Return the item's import record, whose file need not exist.

    The file's path depends only on the cell and the item. `Artifact.write` stores this answer's
    hash in the file, and `Artifact.read` returns None unless the file has that hash.
    """
    return cell.artifact(IMPORT_RECORD_KIND, answer.item.id, answer_key(answer))
