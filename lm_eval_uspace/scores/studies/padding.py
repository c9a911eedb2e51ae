"""The padding study: every single-pass score of the same answers, with counting put into them."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, Results, ScoringMethod
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, by_cell
from lm_eval_uspace.scores.registry import SCORES, score
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import STUDIES, stored_scores
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

# Tokens that are replayed before any result is stored.
GROUP_TOKENS = 2**12


class PaddingStudy(ScoringMethod):
    name, root = "padding", STUDIES

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        self.recorder, self.setup = scoring.recorder, scoring.opened[1]
        self.multiples = sorted(set(self.options.multiples))
        self.passes = len(self.multiples)
        # Only a server's top 20 give top_entropy, and no server reads the padded answers.
        self.names = [
            n for n, one in SCORES.items() if one.formula and "top_entropy" not in one.needs
        ]
        self.counting = cache(self._counting)
        self.medians = {
            task: self._median(cells)
            for task, cells in group_by(scoring.run.cells(), lambda cell: cell.task).items()
            if any(scoring.cases.get(cell) for cell in cells)
        }

    def _median(self, cells: list[Cell]) -> int:
        """Over all finished answers. A study keeps its own, or more items would start it anew."""
        for added in (one for cell in cells for one in stored_scores(cell, STUDIES)):
            if added.method == self.name:
                return int(added.settings["median"])
        lengths = [len(t.token_ids) for c in cells for t in c.traces() if not t.fault]
        return round(np.median(lengths))

    def value_names(self) -> list[str]:
        return [f"{name}@{multiple}" for multiple in self.multiples for name in self.names]

    def settings(self, cell: Cell) -> Json:
        median, context = self.medians[cell.task], self.recorder.spec.context
        return {"multiples": self.multiples, "median": median, "context": context}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        sizes = [self._size(case) + n for case in cases for n in self._paddings(case).values()]
        paddings = sorted({n for case in cases for n in self._paddings(case).values()})
        words = ", ".join(f"{n:,}" for n in paddings) or "no"
        return f"{len(sizes):,} replays of {sum(sizes):,} tokens in all, padded by {words} tokens"

    def check(self, cases: Sequence[TraceRef]) -> None:
        if not any(map(self._paddings, cases)):
            raise UspaceError(
                f"No padded answer fits the context of {self.recorder.spec.context:,} tokens. If "
                "the model takes more, set max_length in --model_args."
            )

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        for own in by_cell(cases):
            most = (sum(self.multiples) + len(self.multiples)) * self.medians[own[0].cell.task]
            size = max(1, GROUP_TOKENS // most)
            for start in range(0, len(own), size):
                yield from self._results(own[start : start + size])

    def _results(self, cases: Sequence[TraceRef]) -> Results:
        jobs: dict[Job, tuple[TraceRef, int]] = {}
        for case in cases:
            trace = case.trace()
            jobs |= {self._padded(trace, n): (case, m) for m, n in self._paddings(case).items()}
        found: dict[tuple[TraceRef, int], dict[str, float]] = {}
        for job in replay(self.recorder.reader, [*jobs]):
            case = jobs[job][0]
            trace = self.recorder.trace(
                job, AnswerRequest(case.item, case.cell.task, case.cell.seed)
            )
            found[jobs[job]] = score(trace)
        for case in cases:
            paddings = self._paddings(case)
            if all((case, multiple) in found for multiple in paddings):
                each = [found.get((case, multiple), {}) for multiple in self.multiples]
                values = [scores.get(name, math.nan) for scores in each for name in self.names]
                yield case, MethodResult(values, {"too_long": len(self.multiples) - len(paddings)})

    def _size(self, case: TraceRef) -> int:
        return len(case.prompt_ids) + case.length

    def _paddings(self, case: TraceRef) -> dict[int, int]:
        """By multiple, the numbers of tokens that fit beside this answer."""
        counts = {multiple: multiple * self.medians[case.cell.task] for multiple in self.multiples}
        return {m: n for m, n in counts.items() if self.recorder.fits(self._size(case) + n)}

    def _padded(self, trace: Trace, count: int) -> Job:
        tokens, place = trace.token_ids.tolist(), self._place(trace)
        padded = tokens[:place] + self.counting(count) + tokens[place:]
        job = self.recorder.finished_job(self.setup, trace.prompt_ids.tolist(), padded)
        job.lacks_stop_token = not trace.thinking and trace.readout == len(tokens) - 1
        job.known_pieces = [""] * len(padded)  # No score reads them, and decoding is slow.
        if trace.forced:
            job.forced = range(trace.forced.start + count, trace.forced.stop + count)
        return job

    def _place(self, trace: Trace) -> int:
        """Before the marker and whatever was forced with it, or else before the answer."""
        if not (marker := self.recorder.prompt_encoder(self.setup).marker):
            return 0
        start = trace.text.rfind(marker.text, 0, int(trace.text_ends[trace.readout]))
        place = (
            trace.readout if marker.token else int(np.searchsorted(trace.text_ends, start, "right"))
        )
        return min(place, trace.forced.start) if trace.forced else place

    def _counting(self, count: int) -> list[int]:
        """Each number takes a token or more."""
        text = ", ".join(map(str, range(1, count + 1)))
        tokenizer = self.recorder.spec.tokenizer
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False)[:count])
