"""TokUR's passes: teacher-forced, with low-rank noise on the query and value projections."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.scores.baselines.projections import find_projections
from lm_eval_uspace.scores.baselines.tokur import RANK, SIGMA


def decompose(logprobs: Tensor) -> Tensor:
    """[tokens, 2] from [passes, tokens, V]: the entropy of the mean, and the mean entropy."""
    probs = logprobs.exp()
    total = torch.special.entr(probs.mean(0)).sum(-1)
    aleatoric = -probs.mul_(logprobs).sum(-1).mean(0)
    return torch.stack([total, aleatoric], 1)


class NoisyPasses:
    """The noise is added to outputs by hooks, so the weights are never written to."""

    def __init__(self, passes: ForcedPasses, sigma: float = SIGMA) -> None:
        self.passes = passes
        runner = passes.runner
        self.projections = find_projections(runner.architecture.blocks, runner.model.config)
        self.directions = [sigma * one.top_directions(RANK).T for one in self.projections]

    @torch.inference_mode()
    def scores(
        self,
        prompt: list[int],
        tokens: list[int],
        streams: Sequence[int | None],
        forced: range = range(0),
    ) -> list[float]:
        """Total, aleatoric and epistemic. There is a pass for each stream, clean for None.

        The tokens at the places `forced` are read, but enter no sum.
        """
        seeds = {ForcedSequence.of(prompt, tokens[:-1]): seed for seed in streams}
        read = [states for _, states in self.passes.run([*seeds], partial(self._read, seeds))]
        if len(read) < len(streams):
            raise MemoryError("the trace does not fit")
        chosen = [place for place in range(len(tokens)) if place not in forced]
        total, aleatoric = self._entropies([states[chosen] for states in read]).tolist()
        return [total, aleatoric, total - aleatoric]

    def _read(
        self, seeds: dict[ForcedSequence, int | None], batch: list[ForcedSequence]
    ) -> Sequence[Tensor]:
        """[T, d] each, on the CPU. Keeping these lets passes take turns where memory is short."""
        randoms = [None if seeds[s] is None else np.random.default_rng(seeds[s]) for s in batch]
        chunks = self.passes.chunks(batch, partial(self._noise, randoms))
        return torch.cat([c.head_inputs[:, c.wanted[0]].cpu() for c in chunks], 1).unbind()

    def _entropies(self, states: Sequence[Tensor]) -> Tensor:
        runner = self.passes.runner
        sums, step = torch.zeros(2, dtype=torch.float64), max(1, self.passes.chunk // len(states))
        for start in range(0, len(states[0]), step):
            with runner.packed.in_use():
                logits = runner.logits(torch.cat([one[start : start + step] for one in states]))
            logprobs = logits.log_softmax(-1, dtype=torch.float32).unflatten(0, (len(states), -1))
            sums += decompose(logprobs).cpu().double().sum(0)
            del logits, logprobs
        return sums

    @contextmanager
    def _noise(
        self, randoms: Sequence[np.random.Generator | None], wanted: Tensor
    ) -> Iterator[None]:
        """Each pass draws token by token, so neither chunks nor batches change its noise."""
        noise = np.zeros((*wanted.shape, len(self.projections), RANK), np.float32)
        for own, places, random in zip(noise, wanted.numpy(), randoms, strict=True):
            if random is not None:
                own[places] = random.standard_normal(own[places].shape)
        draws = torch.from_numpy(noise).to(self.passes.runner.device)
        with ExitStack() as stack:
            for index, projection in enumerate(self.projections):
                hook = partial(self._perturb, index, draws[:, :, index])
                stack.enter_context(projection.layer.register_forward_hook(hook))
            yield

    def _perturb(
        self, index: int, draws: Tensor, _layer: nn.Module, inputs: tuple[Tensor], out: Tensor
    ) -> Tensor:
        """Wx + σ ‖x‖ U ε"""
        directions = self.directions[index] = self.directions[index].to(out.device)
        size = torch.linalg.vector_norm(inputs[0], dim=-1, keepdim=True, dtype=torch.float32)
        shift = (size.to(out.device) * draws.to(out.device)) @ directions
        return shift.add_(out).to(out.dtype)
