"""Filling a run folder: what each item still needs, and saving what comes back."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.leaks import Leaks
from lm_eval_uspace.model.prompter import Setup
from lm_eval_uspace.sources.folders import related_runs
from lm_eval_uspace.sources.reuse import Earlier, adopt, carry_over, find_earlier
from lm_eval_uspace.sources.watch import refuse_thinking
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.streams import stream_seed
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.store.trace_file import write_trace

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Wanted:
    cell: Cell
    item: Item
    prompt_ids: list[int]
    stored: list[tuple[Run, Cell]]
    """The cells that may hold its tokens already."""


class Filling:
    """One command's work on one run. It needs no model: the recorder brings that."""

    def __init__(self, run: Run, setup: Setup) -> None:
        self.run = run
        self.setup = setup
        self.related = related_runs(run, setup.spec)
        self.reread = setup.spec.options.reread
        self.leaks = Leaks()
        self.to_generate: list[Job] = []
        self.to_replay: list[_Wanted] = []
        self._open: dict[Job, tuple[_Wanted, Earlier | None]] = {}

    def add(self, cell: Cell, items: Sequence[Item]) -> None:
        """Save what can be copied, note what needs the model, and say so in one line."""
        cell.plan(item.id for item in items)
        stored = [
            (run, other)
            for run in (self.run, *self.related)
            for other in run.cells()
            if (other.task, other.seed) == (cell.task, cell.seed)
        ]
        counts, folders = Counter[str](), set()
        for item, prompt_ids in zip(items, self.setup.prompts(cell.task, items), strict=True):
            trace = cell.recover(item, prompt_ids)
            if trace and not (self.reread and _lacks_coordinates(trace)):
                self._check(trace)
                counts["done"] += 1
                continue
            job = self._job(_Wanted(cell, item, prompt_ids, stored))
            if earlier := self._open[job][1]:
                folders.add(str(earlier.run.path))
            counts[self._place(job)] += 1
        reused = ""
        if folders:
            copied = f"{counts['copied'] + counts['rebased']} copied"
            if counts["rebased"]:
                copied += " (scored from their stored state; reread=True also reads each token)"
            reused = (
                f"reusing {' and '.join(sorted(folders))}: {copied}, {counts['replay']} to replay, "
                f"{counts['continue']} to continue; "
            )
        message = "%s, seed %d: %s%d to generate, %d already done."
        logger.info(message, cell.task, cell.seed, reused, counts["generate"], counts["done"])

    def ended(self) -> Iterator[Job]:
        """The jobs that lack only signals. Each is read again now, as all would fill the memory."""
        return map(self._job, self.to_replay)

    def save(self, job: Job) -> Trace:
        wanted, earlier = self._open.pop(job)
        cell, anatomy = wanted.cell, self.setup.spec.anatomy
        trace = job.trace(cell.task, cell.seed, wanted.item, anatomy, self.run.basis is not None)
        if earlier and earlier.run is self.run and earlier.trace:
            write_trace(cell.trace_path(trace.item_id), trace)  # Read again, with the same tokens.
        else:
            cell.write(trace, carry_over(earlier, trace, self.run, cell) if earlier else None)
        self._check(trace)
        return trace

    def _job(self, wanted: _Wanted) -> Job:
        cell, item = wanted.cell, wanted.item
        job = Job.of(
            self.setup, item, wanted.prompt_ids, stream_seed(cell.seed, cell.task, item.id)
        )
        job.task = cell.task
        job.stash = cell.slot("generated", item.id, job.key)
        if earlier := find_earlier(job, item, self.run, wanted.stored):
            adopt(job, earlier, self.run, reread=self.reread)
        self._open[job] = wanted, earlier
        return job

    def _place(self, job: Job) -> str:
        if job.recorded:
            return "rebased" if _lacks_coordinates(self.save(job)) else "copied"
        if job.finish:
            self.to_replay.append(self._open.pop(job)[0])
            return "replay"
        self.to_generate.append(job)
        return "continue" if job.tokens else "generate"

    def _check(self, trace: Trace) -> None:
        if self.setup.thinking_unsure:
            refuse_thinking(trace.text)
        said = len(self.leaks.sentences())
        self.leaks.see(trace)
        if self.to_generate and len(self.leaks.sentences()) > said:
            logger.warning("So far %s", " ".join(self.leaks.sentences()))


def _lacks_coordinates(trace: Trace) -> bool:
    could_have = trace.finish != "non_finite" and "coordinates" not in trace.lacks
    return could_have and bool(np.isnan(trace.coordinates).any())
