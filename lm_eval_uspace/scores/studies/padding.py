"""The padding study: the single-pass scores of the same answers, made longer with filler text.

`uspace study padding` runs `PaddingStudy`. The filler is counting ("1, 2, 3, ..."), which says
nothing about the question, so a score that changes with it is measuring length. The filler goes at
the end of the thinking, or before the answer if the model does not think.

The amount of filler is a *multiple* of the task's median answer length. Each padded answer is
replayed, and its scores are stored under names such as `mean_nll@4`, for the multiple 4.
The study also covers users' formulas, both registered ones and those that `uspace score` has added.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod, TraceResults
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, split_by_cell
from lm_eval_uspace.scores.baselines.user_score import user_formulas_for_cells
from lm_eval_uspace.scores.registry import Score, all_scores
from lm_eval_uspace.scores.replayed import rich_needs, score_with_replay
from lm_eval_uspace.sources.source import AnswerRequest
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, stored_scores
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by

GROUP_TOKENS = 2**12
"""About how many tokens are replayed before their results are stored."""


class PaddingStudy(ScoringMethod):
    """The method that replays each answer with several amounts of filler, and scores it."""

    name = "padding"
    root = STUDIES_FOLDER  # The subfolder of a cell in which the results are stored.

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        self.recorder = scoring.recorder
        self.setup = scoring.setup
        self.multiples = sorted(set(self.options.multiples))
        self.user_formulas = user_formulas_for_cells(scoring.refs_by_cell.keys())
        """The users' registered formulas, and those that `uspace score` added to these cells."""
        definitions = all_scores()  # A copy, so the loop below leaves the registry unchanged.
        for name, formula in self.user_formulas.items():
            definitions[name] = Score.from_user_formula(formula)
        # Only single-pass scores have a formula. Those that need the signal `top_entropy` are left
        # out, because only servers provide it, and the padded answers are replayed locally.
        self.definitions = [
            definition
            for definition in definitions.values()
            if definition.formula and "top_entropy" not in definition.needs
        ]
        self.score_names = [definition.name for definition in self.definitions]
        # Rich signals take a second replay of each padded answer.
        needs_rich_signals = bool(rich_needs(self.definitions))
        self.replays_per_multiple = 2 if needs_rich_signals else 1
        self.passes = len(self.multiples) * self.replays_per_multiple  # For each answer.
        self._cached_filler = cache(self._filler_tokens)  # A task's answers share their fillers.

        self.median_by_task: dict[str, int] = {}
        for task, cells in group_by(scoring.run.cells(), lambda cell: cell.task).items():
            has_traces_to_score = any(scoring.refs_by_cell.get(cell) for cell in cells)
            if has_traces_to_score:
                self.median_by_task[task] = self._median_length(cells)

    def _median_length(self, cells: list[Cell]) -> int:
        """Return the median number of tokens over all finished answers in one task's cells.

        If the study has been run on this task before, the median that it used then is returned
        instead. The median is one of the study's settings, so a new median after adding items would
        invalidate the stored results.
        """
        for cell in cells:
            for stored in stored_scores(cell, STUDIES_FOLDER):
                if stored.method == self.name:
                    return int(stored.settings["median"])
        lengths = []
        for cell in cells:
            lengths += [len(trace.token_ids) for trace in cell.traces() if not trace.failure_status]
        return round(np.median(lengths))

    def value_names(self) -> list[str]:
        """Return the name of every score at each multiple."""
        names = []
        for multiple in self.multiples:
            names += [f"{name}@{multiple}" for name in self.score_names]
        return names

    def settings(self, cell: Cell) -> Json:
        """Return what decides the amounts of filler, and the version of each user's formula."""
        settings: Json = {
            "multiples": self.multiples,
            "median": self.median_by_task[cell.task],
            "context": self.recorder.spec.context,  # The context length in tokens.
        }
        if self.user_formulas:
            settings["formulas"] = {
                name: formula.version for name, formula in self.user_formulas.items()
            }
        return settings

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe the replays that are needed."""
        replay_sizes = []
        filler_sizes = set()
        for trace_ref in trace_refs:
            for filler_size in self._filler_sizes(trace_ref).values():
                padded_size = trace_ref.length_with_prompt + filler_size
                replay_sizes += [padded_size] * self.replays_per_multiple
                filler_sizes.add(filler_size)
        size_list = ", ".join(f"{size:,}" for size in sorted(filler_sizes))
        return (
            f"{len(replay_sizes):,} replays of {sum(replay_sizes):,} tokens in all, "
            f"padded by {size_list if filler_sizes else 'no'} tokens"
        )

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` if no answer fits the model's context with any amount of filler."""
        if not any(self._filler_sizes(trace_ref) for trace_ref in trace_refs):
            raise UspaceError(
                f"No padded answer fits the context of {self.recorder.spec.context:,} tokens. If "
                "the model takes more, set max_length in --model_args."
            )

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Yield each answer's scores at all multiples, replaying a few answers at a time."""
        for cell_refs in split_by_cell(trace_refs):
            median = self.median_by_task[cell_refs[0].cell.task]
            # A typical answer is replayed once for each multiple, together with that much filler.
            tokens_per_answer = sum((1 + multiple) * median for multiple in self.multiples)
            group_size = max(1, GROUP_TOKENS // tokens_per_answer)
            for start in range(0, len(cell_refs), group_size):
                yield from self._replay_group(cell_refs[start : start + group_size])

    def _replay_group(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Replay the padded versions of some answers, and yield a result for each answer."""
        # Maps the job for each padded answer to the original answer and the multiple.
        jobs: dict[Job, tuple[TraceRef, int]] = {}
        for trace_ref in trace_refs:
            trace = trace_ref.trace()
            for multiple, filler_size in self._filler_sizes(trace_ref).items():
                jobs[self._padded_job(trace, filler_size)] = (trace_ref, multiple)

        # `forced_runner` runs the model with teacher forcing. `replay` yields each finished job,
        # and leaves out a job that does not fit in memory.
        padded_traces = {}
        for job in replay(self.recorder.forced_runner, list(jobs)):
            trace_ref, multiple = jobs[job]
            request = AnswerRequest(trace_ref.item, trace_ref.cell.task, trace_ref.cell.seed)
            padded_traces[trace_ref, multiple] = self.recorder.trace(job, request)
        # This replays the padded traces a second time, but only if a score needs rich signals.
        all_values = score_with_replay(
            self.recorder, list(padded_traces.values()), self.definitions
        )
        padded_scores: dict[tuple[TraceRef, int], dict[str, float]] = dict(
            zip(padded_traces, all_values, strict=True)
        )

        for trace_ref in trace_refs:
            fitting_multiples = list(self._filler_sizes(trace_ref))
            # If one of its replays did not fit in memory, the answer gets no result. The next
            # command then tries the answer again.
            if any((trace_ref, multiple) not in padded_scores for multiple in fitting_multiples):
                continue
            values = []
            for multiple in self.multiples:
                # A multiple at which the answer is too long for the model gets NaN.
                scores = padded_scores.get((trace_ref, multiple), {})
                values += [scores.get(name, math.nan) for name in self.score_names]
            n_too_long = len(self.multiples) - len(fitting_multiples)
            yield trace_ref, MethodResult(values, counts={"too_long": n_too_long})

    def _filler_sizes(self, trace_ref: TraceRef) -> dict[int, int]:
        """Return the number of filler tokens for each multiple at which the answer still fits."""
        sizes = {}
        for multiple in self.multiples:
            filler_size = multiple * self.median_by_task[trace_ref.cell.task]
            if self.recorder.fits_context(trace_ref.length_with_prompt + filler_size):
                sizes[multiple] = filler_size
        return sizes

    def _padded_job(self, trace: Trace, filler_size: int) -> Job:
        """Build the replay job for a trace with `filler_size` tokens of filler put into it."""
        tokens = trace.token_ids.tolist()
        position = self._filler_position(trace)
        padded = tokens[:position] + self._cached_filler(filler_size) + tokens[position:]

        job = self.recorder.job_for_replay(self.setup, trace.prompt_ids.tolist(), padded)
        # If the model does not think, the read-out is the token before the stop token. So a
        # read-out at the very last token means that the source left the stop token out. The job
        # needs this fact to find the same read-out in the padded answer.
        model_thinks = trace.thinking
        readout_is_last_token = trace.readout == len(tokens) - 1
        job.lacks_stop_token = not model_thinks and readout_is_last_token
        # Only a user's formula might read the tokens' texts. If there is no such formula, we supply
        # empty texts, so that the job skips the slow decoding of each token.
        if not self.user_formulas:
            job.known_token_texts = [""] * len(padded)
        if trace.forced:
            # `forced` is the range of the forced tokens' indices. They all follow the filler.
            job.forced = range(trace.forced.start + filler_size, trace.forced.stop + filler_size)
        return job

    def _filler_position(self, trace: Trace) -> int:
        """Return the index of the token before which the filler goes.

        The filler goes directly before the marker. If we forced the thinking to end, it goes before
        all the forced tokens. If the model does not think, it goes at the start of the answer.
        """
        marker = self.recorder.prompt_encoder(self.setup).marker
        if not marker:  # The model does not think.
            return 0
        if marker.token is not None:  # The marker is a single token, at the read-out's index.
            position = trace.readout
        else:
            # The marker has several tokens, and its last token is at the read-out's index. Find the
            # marker's first character in the text, and then the token that contains that character.
            # `text_ends` holds the character offset at which each token ends.
            readout_end = int(trace.text_ends[trace.readout])
            marker_offset = trace.text.rfind(marker.text, 0, readout_end)
            position = int(np.searchsorted(trace.text_ends, marker_offset, side="right"))
        return min(position, trace.forced.start) if trace.forced else position

    def _filler_tokens(self, size: int) -> list[int]:
        """Return the first `size` tokens of the text "1, 2, 3, ..."."""
        # Counting up to `size` is enough, since each number takes at least one token.
        text = ", ".join(str(number) for number in range(1, size + 1))
        tokens = self.recorder.spec.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return list(tokens[:size])
