"""TokUR (2025): how the next-token distributions move under low-rank noise in attention."""

import logging
from argparse import _ArgumentGroup
from collections.abc import Sequence
from functools import partial

from lm_eval_uspace.scores.baselines.context import ScoringContext, whole_number
from lm_eval_uspace.scores.baselines.method import (
    MethodResult,
    Results,
    ScoringMethod,
    baseline,
    in_groups,
)
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

RANK = 8
SIGMA = 0.1


@baseline
class Tokur(ScoringMethod):
    name = "tokur"
    scores = (
        Score(
            "tokur_total",
            "TokUR total",
            "The entropy of the mean prediction under noisy weights, summed over tokens.",
            "TokUR, 2025",
        ),
        Score(
            "tokur_aleatoric",
            "TokUR aleatoric",
            "The mean entropy under noisy weights, summed over tokens.",
            "TokUR, 2025",
        ),
        Score(
            "tokur_epistemic",
            "TokUR epistemic",
            "How far predictions under noisy weights disagree, summed over tokens.",
            "TokUR, 2025",
        ),
    )
    passes, goes_first = 10, True

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        self.passes = self.options.tokur_passes

    @classmethod
    def add_arguments(cls, group: _ArgumentGroup) -> None:
        about = "passes an item, the clean one included (default: %(default)s)"
        group.add_argument(
            "--tokur_passes",
            type=partial(whole_number, 2),
            default=cls.passes,
            metavar="N",
            help=about,
        )

    def settings(self, cell: Cell) -> Json:
        return {"clean_passes": 1, "noisy_passes": self.passes - 1, "rank": RANK, "sigma": SIGMA}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        tokens = sum(len(case.prompt_ids) + self.passes * case.length for case in cases)
        return f"{self.passes} passes each, about {tokens:,} tokens read"

    def check(self, cases: Sequence[TraceRef]) -> None:
        from lm_eval_uspace.scores.baselines.projections import find_projections

        spec = self.scoring.recorder.spec
        found = len(find_projections(spec.architecture.blocks, spec.config))
        if found < (full := 2 * len(spec.architecture.blocks)):
            logger.info(
                "TokUR perturbs %d query and value projections, not %d: some of this model's "
                "layers have none of their own.",
                found,
                full,
            )

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        from lm_eval_uspace.model.engine.forced import ForcedPasses
        from lm_eval_uspace.scores.baselines.noisy_passes import NoisyPasses

        prompts = [case.prompt_ids.tolist() for case in cases]
        noisy = NoisyPasses(ForcedPasses(self.scoring.recorder.reader, prompts))

        def result(case: TraceRef) -> MethodResult:
            streams = [None, *(case.stream(f"tokur-{index}") for index in range(1, self.passes))]
            trace = case.trace()
            prompt, tokens = trace.prompt_ids.tolist(), trace.token_ids.tolist()
            return MethodResult(noisy.scores(prompt, tokens, streams, trace.forced))

        return in_groups(lambda group: [result(*group)], cases, 1)
