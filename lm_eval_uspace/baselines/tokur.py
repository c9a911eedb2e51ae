"""TokUR (2025): how the next-token distributions move under low-rank noise in attention."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.baselines.cases import Case, by_cell
from lm_eval_uspace.baselines.method import Method, Result, Results, in_groups
from lm_eval_uspace.baselines.model import RunModel
from lm_eval_uspace.baselines.projections import find_projections
from lm_eval_uspace.engine.batch import SharedPrefix
from lm_eval_uspace.engine.forced import Passes
from lm_eval_uspace.engine.memory import is_out_of_memory
from lm_eval_uspace.engine.network import CHUNK_TOKENS
from lm_eval_uspace.traces.cell import Cell

logger = logging.getLogger(__name__)

RANK = 8
SIGMA = 0.1


def decompose(logprobs: Tensor) -> Tensor:
    """[tokens, 2] from [passes, tokens, V]: the entropy of the mean, and the mean entropy."""
    probs = logprobs.exp()
    total = torch.special.entr(probs.mean(0)).sum(-1)
    aleatoric = -probs.mul_(logprobs).sum(-1).mean(0)
    return torch.stack([total, aleatoric], 1)


class NoisyPasses:
    """The noise is added to outputs by hooks, so the weights are never written to."""

    def __init__(self, passes: Passes, sigma: float = SIGMA) -> None:
        self.passes = passes
        network = passes.network
        self.projections = find_projections(network.anatomy.blocks, network.model.config)
        self.directions = [sigma * one.top_directions(RANK).T for one in self.projections]

    @torch.inference_mode()
    def scores(
        self,
        prefix: SharedPrefix,
        prompt: list[int],
        tokens: list[int],
        streams: Sequence[int | None],
    ) -> list[float]:
        """Total, aleatoric and epistemic. There is a pass for each stream, clean for None."""
        row, first = prompt + tokens[:-1], len(prompt) - 1
        step = self.passes.rows_at_once(len(row))
        states: list[Tensor] = []
        while len(states) < len(streams):
            group = streams[len(states) : len(states) + step]
            try:
                states += self._states(prefix, row, first, group).unbind()
            except (RuntimeError, MemoryError) as error:
                if len(group) == 1 or not is_out_of_memory(error):
                    raise
                step = len(group) // 2
        total, aleatoric = self._entropies(states).tolist()
        return [total, aleatoric, total - aleatoric]

    def _states(
        self, prefix: SharedPrefix, row: list[int], first: int, streams: Sequence[int | None]
    ) -> Tensor:
        """[passes, T, d] on the CPU. Keeping these lets passes take turns where memory is short."""
        randoms = [None if seed is None else np.random.default_rng(seed) for seed in streams]
        hooks = partial(self._noise, randoms, first)
        fed = self.passes.feed(prefix, [row] * len(streams), start=first, hooks=hooks)
        return torch.cat([states[:, max(0, first - start) :].cpu() for start, states in fed], 1)

    def _entropies(self, states: Sequence[Tensor]) -> Tensor:
        sums, step = torch.zeros(2, dtype=torch.float64), max(1, CHUNK_TOKENS // len(states))
        for start in range(0, len(states[0]), step):
            chunk = torch.cat([one[start : start + step] for one in states])
            logprobs = self.passes.logprobs(chunk).unflatten(0, (len(states), -1))
            sums += decompose(logprobs).cpu().double().sum(0)
            del logprobs
        return sums

    @contextmanager
    def _noise(
        self, randoms: Sequence[np.random.Generator | None], first: int, start: int, end: int
    ) -> Iterator[None]:
        """Each pass draws token by token, so neither chunks nor batches change its noise."""
        noise = np.zeros((len(randoms), end - start, len(self.projections), RANK), np.float32)
        for own, random in zip(noise[:, max(0, first - start) :], randoms, strict=True):
            if random is not None:
                own[:] = random.standard_normal(own.shape)
        draws = torch.from_numpy(noise).to(self.passes.network.device)
        with ExitStack() as stack:
            for index, projection in enumerate(self.projections):
                hook = partial(self._perturb, index, draws[:, :, index])
                stack.enter_context(projection.layer.register_forward_hook(hook))
            yield

    def _perturb(self, index: int, draws: Tensor, _layer: Any, inputs: Any, out: Tensor) -> Tensor:
        """Wx + σ ‖x‖ U ε"""
        directions = self.directions[index] = self.directions[index].to(out.device)
        size = torch.linalg.vector_norm(inputs[0], dim=-1, keepdim=True, dtype=torch.float32)
        shift = (size.to(out.device) * draws.to(out.device)) @ directions
        return shift.add_(out).to(out.dtype)


class Tokur(Method):
    name = "tokur"
    scores = ("tokur_total", "tokur_aleatoric", "tokur_epistemic")

    def __init__(self, model: RunModel, passes: int) -> None:
        self.model = model
        self.passes = passes

    def settings(self, cell: Cell) -> dict[str, Any]:
        return {"clean_passes": 1, "noisy_passes": self.passes - 1, "rank": RANK, "sigma": SIGMA}

    def cost(self) -> dict[str, int]:
        return {"passes": self.passes, "samples": 0, "labels": 0}

    def estimate(self, cases: Sequence[Case]) -> str:
        tokens = sum(len(case.prompt_ids) + self.passes * case.length for case in cases)
        return f"{self.passes} passes each, about {tokens:,} tokens read"

    def check(self, cases: Sequence[Case]) -> None:
        subject = self.model.setup.subject
        found = len(find_projections(subject.anatomy.blocks, subject.config))
        if found < (full := 2 * len(subject.anatomy.blocks)):
            logger.info(
                "TokUR perturbs %d query and value projections, not %d: some of this model's "
                "layers have none of their own.",
                found,
                full,
            )

    def compute(self, cases: Sequence[Case]) -> Results:
        noisy = NoisyPasses(Passes(self.model.engine()))
        for own in by_cell(cases):
            prefix = noisy.passes.prefix([case.prompt_ids.tolist() for case in own])
            yield from in_groups(partial(self._results, noisy, prefix), own, 1)

    def _results(
        self, noisy: NoisyPasses, prefix: SharedPrefix, cases: Sequence[Case]
    ) -> list[Result]:
        (case,) = cases
        streams = [None, *(case.stream(f"tokur-{index}") for index in range(1, self.passes))]
        tokens = case.trace().token_ids.tolist()
        return [Result(noisy.scores(prefix, case.prompt_ids.tolist(), tokens, streams))]
