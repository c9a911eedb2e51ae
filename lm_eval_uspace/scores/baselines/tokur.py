"""TokUR (2025): how the next-token distributions move under low-rank noise in attention.

Each answer is replayed several times. The first pass is *clean*, and the others add random noise to
the query and value projections of the attention layers. The noise is applied only at the positions
that predict a generated token, so all passes share one reading of the prompt.

This module registers the method with `uspace score`. `noisy_passes.py` runs the passes, and
`projections.py` finds the layers. Those two modules load torch, which a report does not need, so
they are imported only where they are used.
"""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence
from functools import partial

from lm_eval_uspace.scores.baselines.context import ScoringContext, parse_whole_number
from lm_eval_uspace.scores.baselines.method import (
    MethodResult,
    ScoringMethod,
    TraceResults,
    baseline,
    one_at_a_time,
)
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

RANK = 8
"""The rank of the noise: the number of directions in which a projection is perturbed."""
SIGMA = 0.1
"""The standard deviation of the noise, relative to the norm of the projection's input."""


@baseline
class Tokur(ScoringMethod):
    """The TokUR baseline, which gives three scores from the same passes."""

    name = "tokur"
    scores = (
        Score(
            name="tokur_total",
            title="TokUR total",
            meaning="The model rereads its answer several times with noise in its weights. The "
            "score is the entropy of its average prediction, summed over the tokens.",
            source="TokUR, 2025",
        ),
        Score(
            name="tokur_aleatoric",
            title="TokUR aleatoric",
            meaning="The model rereads its answer several times with noise in its weights. The "
            "score is the average entropy of its predictions, summed over the tokens.",
            source="TokUR, 2025",
        ),
        Score(
            name="tokur_epistemic",
            title="TokUR epistemic",
            meaning="How much the model's predictions change when noise is added to its "
            "weights. It is TokUR total minus TokUR aleatoric.",
            source="TokUR, 2025",
        ),
    )
    passes = 10  # The default, which `__init__` replaces with the value of `--tokur_passes`.
    # `compute` raises an error on quantised weights. `check` cannot detect those, since it loads no
    # weights. So TokUR runs before the other baselines, and the user sees the error early.
    runs_first = True

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        self.passes = self.options.tokur_passes

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        """Add the option for the number of passes, which must be at least 2."""
        min_passes = 2  # The clean pass and one noisy pass.
        group.add_argument(
            "--tokur_passes",
            type=partial(parse_whole_number, min_passes),
            default=cls.passes,
            metavar="N",
            help="passes per item, including the one without noise (default: %(default)s)",
        )

    def settings(self, cell: Cell) -> Json:
        """Return the number of passes, and the shape and size of the noise."""
        return {"clean_passes": 1, "noisy_passes": self.passes - 1, "rank": RANK, "sigma": SIGMA}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe how many tokens are read. Each prompt is read only once for all passes."""
        tokens = sum(len(ref.prompt_ids) + self.passes * ref.length for ref in trace_refs)
        return f"{self.passes} passes each, about {tokens:,} tokens read"

    def check(self, trace_refs: Sequence[TraceRef]) -> None:
        """Raise `UspaceError` for an unknown attention layout. Log if some layers get no noise."""
        from lm_eval_uspace.scores.baselines.projections import find_projections

        # `spec` describes the model: it has the config, and the layers without their weights.
        spec = self.scoring.recorder.spec
        n_found = len(find_projections(spec.architecture.blocks, spec.config))
        n_expected = 2 * len(spec.architecture.blocks)  # One query and one value projection each.
        if n_found < n_expected:  # A recurrent layer, for example, has neither projection.
            logger.info(
                "TokUR perturbs %d query and value projections, not %d: some of this model's "
                "layers lack one or both of these projections.",
                n_found,
                n_expected,
            )

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Yield the three scores of each trace."""
        from lm_eval_uspace.model.engine.forced import ForcedPasses
        from lm_eval_uspace.scores.baselines.noisy_passes import NoisyPasses

        prompts = [trace_ref.prompt_ids.tolist() for trace_ref in trace_refs]
        model_runner = self.scoring.recorder.forced_runner
        # All prompts are passed up front, so that the model reads their shared prefix only once.
        teacher_forced_passes = ForcedPasses(model_runner, prompts)
        noisy_passes = NoisyPasses(teacher_forced_passes, sigma=SIGMA, rank=RANK)

        def score_trace(trace_ref: TraceRef) -> MethodResult:
            seeds: list[int | None] = [None]  # One seed for each pass. None means no noise.
            for index in range(1, self.passes):
                seeds.append(trace_ref.random_seed(f"tokur-{index}"))
            trace = trace_ref.trace()
            values = noisy_passes.scores(
                prompt=trace.prompt_ids.tolist(),
                tokens=trace.token_ids.tolist(),
                seeds=seeds,
                forced=trace.forced,  # The indices of tokens that we inserted. They are skipped.
            )
            return MethodResult(values)

        return one_at_a_time(score_trace, trace_refs)
