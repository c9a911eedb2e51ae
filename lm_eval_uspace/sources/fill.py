"""Filling a run folder, whatever the source: resume, reuse, ask, store and show progress."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from lm_eval_uspace.data.draw import place_in_order
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.sources.carry_over import derived_files
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.source import AnswerRequest, Answers, ReusePlan, Source
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import write_trace
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)


class MissingAnswersError(UspaceError):
    """A source went through all its requests, and failed on some."""

    def __init__(self, message: str, requests: Sequence[AnswerRequest]) -> None:
        super().__init__(message)
        self.requests = requests


def fill(source: Source, setup: Setup, run: Run, wanted: Mapping[Cell, Sequence[Item]]) -> None:
    """Give each item a trace in its cell. Nothing that a run beside it holds is paid for again.

    All cells are answered together, so that no task waits for another's longest answer.
    """
    source.resume(run, setup)
    beside = [other for other in runs_in(run.path.parent) if other.fingerprint != run.fingerprint]
    writer = _Writer(source, setup, run, [one for one in beside if source.can_reuse(run, one)])
    waiting = [request for cell, items in wanted.items() for request in writer.begin(cell, items)]
    try:
        for request, trace in answer_all(source, setup, waiting, writer.monitor):
            writer.save(request, trace)
    except MissingAnswersError as error:
        for request in error.requests:
            assert request.cell
            request.cell.note_failure(request.item.id)
        kept = "None of them is graded. The rest are kept, and the same command tries those alone."
        raise MissingAnswersError(f"{error} {kept}", error.requests) from None
    writer.monitor.conclude()


def answer_all(
    source: Source, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
) -> Answers:
    """The source's answers, and then an error if any is missing. Save each as it comes."""
    missing = dict.fromkeys(requests)
    for request, trace in source.answer(setup, requests, monitor) if requests else ():
        monitor.inspect(trace)
        del missing[request]
        yield request, trace
    if missing:
        raise MissingAnswersError(
            f"{len(missing):,} of {len(requests):,} answers are missing ({source.why_missing()}).",
            list(missing),
        )


class _Writer:
    """Writes into one run, and reads the related ones."""

    def __init__(self, source: Source, setup: Setup, run: Run, related: list[Run]) -> None:
        self.source, self.setup, self.run, self.related = source, setup, run, related
        self.verdicts = VerdictStore([run])
        self.monitor = GenerationMonitor("Generating", no_thinking=source.stops_at_thinking(setup))
        self.outdated: set[AnswerRequest] = set()
        """Those whose stored trace does not serve, even if the new one has the same text."""

    def begin(self, cell: Cell, items: Sequence[Item]) -> list[AnswerRequest]:
        """Save what can be copied, and say so in one line. Returns what the source must answer."""
        # A report on an interrupted run counts only a beginning of this order.
        ordered = sorted(items, key=lambda item: place_in_order(item.id))
        requests = (AnswerRequest(item, cell.task, cell.seed, cell) for item in ordered)
        lacking = [request for request in requests if not self._is_done(request, cell)]
        self.outdated |= {one for one in lacking if cell.trace_path(one.item.id).exists()}
        cell.plan(item.id for item in items)
        cells = [
            other
            for run in (self.run, *self.related)
            for other in run.cells()
            if (other.task, other.seed) == (cell.task, cell.seed)
        ]
        waiting, counts, folders = [], Counter(done=len(items) - len(lacking)), set()
        for request in lacking:
            if same := self._from_same_run(request, cells):
                request.reuse = same
                counts["done"] += 1
            elif reuse := self.source.reuse(self.setup, request, cells):
                request.reuse = reuse
                folders.add(str(reuse.cell.run.path))
                counts[reuse.step] += 1
            else:
                counts["generate"] += 1
            if (reuse := request.reuse) and reuse.trace:
                self.monitor.inspect(reuse.trace)
                self.save(request, reuse.trace)
                counts["rebased"] += lacks_coordinates(reuse.trace)
            else:
                waiting.append(request)
        logger.info("%s: %s", cell.name, _plan_text(counts, folders))
        return waiting

    def save(self, request: AnswerRequest, trace: Trace) -> None:
        cell, earlier = request.cell, request.reuse and request.reuse.cell
        assert cell
        self.verdicts.copy_into(cell, trace)
        if earlier and earlier.path == cell.path and cell.trace_path(trace.item_id).exists():
            write_trace(cell.trace_path(trace.item_id), trace)  # Read again, with the same tokens.
        elif request in self.outdated or not self._has_arrived(request, cell, trace):
            cell.set_aside(trace.item_id)
            cell.write(trace, derived_files(earlier, cell, trace) if earlier else None)
        request.reuse = None  # Or the list of requests would hold every trace that was copied.

    def _has_arrived(self, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Whether a job beside this one has stored the very same answer meanwhile."""
        there = cell.find(trace.item_id) if cell.trace_path(trace.item_id).exists() else None
        is_same = there and (there.text, there.finish) == (trace.text, trace.finish)
        return bool(is_same and self._is_done(request, cell))

    def _is_done(self, request: AnswerRequest, cell: Cell) -> bool:
        if not (trace := cell.find(request.item.id)):
            cell.set_aside(request.item.id)  # It is damaged, if it is there.
            return False
        if trace.item != request.item or not self.source.accepts(self.setup, request, cell, trace):
            return False
        self.monitor.inspect(trace)
        self.verdicts.copy_into(cell, trace)
        return True

    def _from_same_run(self, request: AnswerRequest, cells: list[Cell]) -> ReusePlan | None:
        """So that mending a gold, or adding questions to a file, generates nothing twice."""
        item = request.item
        for cell in cells:
            trace = cell.find(item.id) if cell.run is self.run else None
            is_alike = trace and trace.item.kind == item.kind
            if trace and is_alike and self.source.accepts(self.setup, request, cell, trace):
                return ReusePlan(cell, "copy", replace(trace, item=item))
        return None


def lacks_coordinates(trace: Trace) -> bool:
    """Whether it took another basis from its stored state, and so lacks most coordinates."""
    could_have = trace.finish != "non_finite" and trace.has("coordinates")
    return could_have and bool(np.isnan(trace.coordinates).any())


def _plan_text(counts: Counter[str], folders: set[str]) -> str:
    rest = f"{counts['generate']} to generate, {counts['done']} already done."
    if not folders:
        return rest
    copied = f"{counts['copy']} copied"
    if counts["rebased"]:
        copied += " (scored from their stored state; reread=True also reads each token)"
    return (
        f"reusing {' and '.join(sorted(folders))}: {copied}, {counts['replay']} to replay, "
        f"{counts['continue']} to continue; {rest}"
    )
