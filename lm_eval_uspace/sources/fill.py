"""Fill a run folder with a source's answers, and reuse every answer that is already stored.

All traces enter a run through `fill`. It takes each item's trace from the first place that has
one: the item's own cell, another cell of the same run, a sibling run, and last the source.
`answer_all` is that last step alone, for callers that add no traces to a run, such as `ask` and the
baselines.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lm_eval_uspace.data.draw import shuffle_key
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.carry_over import derived_files
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces, ReusePlan, Source
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import write_trace
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)


class MissingAnswersError(UspaceError):
    """Raised when a source has finished without answering some requests, listed in `requests`."""

    def __init__(self, message: str, requests: Sequence[AnswerRequest]) -> None:
        super().__init__(message)
        self.requests = requests


def fill(source: Source, setup: Setup, run: Run, wanted: Mapping[Cell, Sequence[Item]]) -> None:
    """Give each wanted item a trace in its cell.

    All cells are answered together, so that no task waits for another's longest answer.

    Raises:
        MissingAnswersError: If the source failed on some items. All others are stored first.
    """
    source.resume(run, setup)  # Prepares the source to add answers to this run, new or old.
    reusable_runs = [
        sibling
        for sibling in runs_in(run.path.parent)
        if sibling.fingerprint != run.fingerprint and source.reuse_policy.can_reuse(run, sibling)
    ]
    writer = _RunWriter(source, setup, run, reusable_runs)
    pending = []
    for cell, items in wanted.items():
        pending += writer.prepare_cell(cell, items)
    try:
        for request, trace in answer_all(source, setup, pending, writer.monitor):
            writer.save(request, trace)
    except MissingAnswersError as error:
        for request in error.requests:
            assert request.cell  # Every request that `prepare_cell` makes has a cell.
            request.cell.note_failure(request.item.id)
        advice = (
            "None of them is graded. The rest are kept, and the same command retries only the "
            "missing ones."
        )
        raise MissingAnswersError(f"{error} {advice}", error.requests) from None
    writer.monitor.log_summary()


def answer_all(
    source: Source, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
) -> RequestTraces:
    """Yield each request with its trace as the source answers it. Nothing is stored here.

    Raises:
        MissingAnswersError: After the last answer, if the source left any request out.
    """
    if not requests:
        return
    missing = dict.fromkeys(requests)  # A dict serves as a set that keeps its order.
    for request, trace in source.answer(setup, requests, monitor):
        monitor.check_trace(trace)
        del missing[request]
        yield request, trace
    if missing:
        raise MissingAnswersError(
            f"{len(missing):,} of {len(requests):,} answers are missing ({source.why_missing()}).",
            list(missing),
        )


class _RunWriter:
    """Saves traces into one run, and looks for reusable ones in it and in `reusable_runs`."""

    def __init__(self, source: Source, setup: Setup, run: Run, reusable_runs: list[Run]) -> None:
        self.policy = source.reuse_policy
        self.setup = setup
        self.run = run
        self.reusable_runs = reusable_runs
        self.verdicts = VerdictStore([run])  # The store also reads the sibling runs' verdicts.
        self.verb = "import" if source.is_import else "generate"
        label = "Importing" if source.is_import else "Generating"
        # The monitor shows the progress bar and checks each trace. If the source has only guessed
        # that the model does not think, the monitor raises an error on a trace that has thinking.
        self.monitor = GenerationMonitor(
            label, assumes_no_thinking=source.assumes_no_thinking(setup)
        )
        # The requests whose stored trace was rejected, for example because the item changed.
        self.outdated: set[AnswerRequest] = set()

    def prepare_cell(self, cell: Cell, items: Sequence[Item]) -> list[AnswerRequest]:
        """Save the traces that can be copied, and log in one line what is left to do.

        Returns:
            The requests that the source must answer. Some have a `reuse` plan to start from.
        """
        unanswered = self._unanswered_requests(cell, items)
        # Record the wanted ids in the cell, so that a report can tell that a run is unfinished.
        cell.plan(item.id for item in items)
        candidates = self._cells_of_same_task_and_seed(cell)

        pending = []
        counts = Counter(done=len(items) - len(unanswered))
        reused_folders = set()
        for request in unanswered:
            plan = self._copy_from_same_run(request, candidates)
            if plan:
                counts["done"] += 1  # The run already has this answer, so it is logged as done.
            else:
                plan = self.policy.plan(self.setup, request, candidates)
                if plan:
                    reused_folders.add(str(plan.cell.run.path))
                    counts[plan.step] += 1  # `_describe_plan` explains the steps.
                else:
                    counts["generate"] += 1
            request.reuse = plan
            if plan and plan.trace:  # The trace is complete, so the source is not needed.
                self.monitor.check_trace(plan.trace)
                self.save(request, plan.trace)
                if lacks_coordinates(plan.trace):
                    counts["copied_to_new_basis"] += 1
            else:
                pending.append(request)
        logger.info("%s: %s", cell.name, _describe_plan(counts, reused_folders, self.verb))
        return pending

    def save(self, request: AnswerRequest, trace: Trace) -> None:
        """Store a request's trace, with the earlier verdicts and baselines that still apply."""
        cell = request.cell
        assert cell
        reused_cell = request.reuse.cell if request.reuse else None
        self.verdicts.copy_into(cell, trace)  # Copy any verdicts that exist for the same answer.
        path = cell.trace_path(trace.item_id)
        reuses_own_cell = reused_cell is not None and reused_cell.path == cell.path
        if reuses_own_cell and path.exists():
            # This happens when `reread=True` replays a stored trace to add coordinates, for
            # example. Only the trace is overwritten, so the files derived from its tokens are kept.
            write_trace(path, trace)
        elif stored := self._find_duplicate(request, cell, trace):
            # Another process has just stored the same answer, so there is no need to replace it.
            self._keep_stored_trace(cell, stored)
        else:
            # Any earlier trace of the item moves to the cell's folder `set-aside/`.
            cell.set_aside(trace.item_id)
            derived = derived_files(reused_cell, cell, trace) if reused_cell else None
            cell.write(trace, derived)
        # Drop the plan, or the list of requests would keep every copied trace in memory.
        request.reuse = None

    def _unanswered_requests(self, cell: Cell, items: Sequence[Item]) -> list[AnswerRequest]:
        """Return a request for each item that has no usable trace in the cell."""
        requests = []
        # The order is fixed and pseudo-random. A report on an interrupted run counts only the
        # first items in this order, which are a random sample of the task.
        for item in sorted(items, key=lambda item: shuffle_key(item.id)):
            request = AnswerRequest(item, cell.task, cell.seed, cell)
            stored = cell.find(item.id)
            if not stored:
                cell.set_aside(item.id)  # Moves an unreadable file away, if there is one.
            elif self._answers_request(request, cell, stored):
                self._keep_stored_trace(cell, stored)
                continue
            requests.append(request)
            if cell.trace_path(item.id).exists():
                self.outdated.add(request)
        return requests

    def _cells_of_same_task_and_seed(self, cell: Cell) -> list[Cell]:
        """Return the cells of the same task and seed, in this run and in the reusable ones."""
        cells = []
        for run in (self.run, *self.reusable_runs):
            for other in run.cells():
                if other.task == cell.task and other.seed == cell.seed:
                    cells.append(other)
        return cells

    def _find_duplicate(self, request: AnswerRequest, cell: Cell, trace: Trace) -> Trace | None:
        """Return the cell's trace if another process has stored the same answer in the meantime."""
        # A rejected trace must be replaced, even if it would now pass `_answers_request`. That can
        # happen in an import, which records the new answer's hash before its trace is saved.
        if request in self.outdated:
            return None
        if not cell.trace_path(trace.item_id).exists():
            return None
        stored = cell.find(trace.item_id)
        if not stored or stored.text != trace.text or stored.finish != trace.finish:
            return None
        # Equal text is not enough: the stored trace must also pass the checks for this request.
        return stored if self._answers_request(request, cell, stored) else None

    def _answers_request(self, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a trace that is stored in the request's cell can serve as its answer."""
        # Older releases stored only the last message of some imported conversations. Such an item
        # has `has_lost_messages` set, and never equals the request's item. We treat it as the same
        # item anyway, because replacing its trace would lose the user's labels.
        is_same_item = trace.item == request.item or trace.item.has_lost_messages
        # Even for the same item, the source's policy can reject the trace.
        return is_same_item and self.policy.accepts(self.setup, request, cell, trace)

    def _keep_stored_trace(self, cell: Cell, trace: Trace) -> None:
        """Have the monitor check a stored trace, and copy sibling runs' verdicts on its answer."""
        self.monitor.check_trace(trace)
        self.verdicts.copy_into(cell, trace)

    def _copy_from_same_run(self, request: AnswerRequest, cells: list[Cell]) -> ReusePlan | None:
        """Return a plan to copy the item's trace from any cell of this run that has it.

        Correcting a gold or adding questions to a file starts a new cell. Copying from the old
        cell avoids answering the unchanged questions again. The result is None if no cell has a
        usable trace.
        """
        item = request.item
        for cell in cells:
            if cell.run is not self.run:
                continue
            trace = cell.find(item.id)
            # The kind decides the budget and the stop strings, so it must be the same too.
            if not trace or trace.item.kind != item.kind:
                continue
            # An item can keep its id when its question is edited. `accepts` compares the prompts.
            if self.policy.accepts(self.setup, request, cell, trace):
                return ReusePlan(cell, "copy", replace(trace, item=item))
        return None


def lacks_coordinates(trace: Trace) -> bool:
    """Return whether a trace lacks per-token coordinates that a replay would give.

    This happens when a trace is copied from a run with another basis. A trace stores only the
    read-out's hidden state, so the copy gets new coordinates for that token and NaN for the others.
    """
    # A replay cannot help if the model's logits became NaN or infinite, or if the trace has no
    # coordinates at all, as in a run without a basis.
    if trace.finish == "non_finite" or not trace.has("coordinates"):
        return False
    return bool(np.isnan(trace.coordinates).any())


def _describe_plan(counts: Counter[str], reused_folders: set[str], verb: str) -> str:
    """Describe in one line how many items are copied, replayed, continued, new and done.

    Args:
        counts: The number of items under each of these keys:

            - "copy": the stored answer is complete.
            - "copied_to_new_basis": those copies that came from a run with another basis.
            - "replay": the stored tokens are complete, but lack signals.
            - "continue": the stored tokens are only a start, and more must be generated.
            - "generate": nothing can be reused.
            - "done": this run already has the answer.
        reused_folders: The folders of the runs whose traces are reused.
        verb: How the source gets a new answer: "generate" or "import".
    """
    rest = f"{counts['generate']} to {verb}, {counts['done']} already done."
    if not reused_folders:
        return rest
    copied = f"{counts['copy']} copied"
    if counts["copied_to_new_basis"]:
        copied += " (with coordinates at the read-out only; reread=True adds the other tokens)"
    steps = [copied]
    if counts["replay"]:
        steps.append(f"{counts['replay']} to replay (their stored tokens are scored again)")
    steps.append(f"{counts['continue']} to continue")
    folders = " and ".join(sorted(reused_folders))
    return f"reusing {folders}: {', '.join(steps)}; {rest}"
