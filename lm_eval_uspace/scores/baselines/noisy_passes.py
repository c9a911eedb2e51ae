"""The forward passes of the TokUR baseline: replays with low-rank noise in the attention layers.

`tokur.py` calls `NoisyPasses.scores` for each answer. The answer is replayed several times, with
different noise on the query and value projections. At each token, the entropy of the passes' mean
distribution is the *total* uncertainty, and the mean of their entropies is the *aleatoric* part.
The rest is the *epistemic* part, which measures how much the passes disagree.

In shapes, T is the number of generated tokens, d the width of the hidden state, and V the size of
the vocabulary.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.scores.baselines.projections import find_projections


def decompose(logprobs: Tensor) -> Tensor:
    """Compute the total and the aleatoric uncertainty [T, 2] from `logprobs` [passes, T, V]."""
    probs = logprobs.exp()
    total = torch.special.entr(probs.mean(dim=0)).sum(dim=-1)  # `entr(p)` is -p log p.
    # `mul_` overwrites `probs`, to save a tensor of that size.
    negative_entropies = probs.mul_(logprobs).sum(dim=-1)
    aleatoric = -negative_entropies.mean(dim=0)
    return torch.stack([total, aleatoric], dim=1)


class NoisyPasses:
    """Replays answers with noise. Hooks add it to the layers' outputs, so no weight is changed.

    A projection with the weight W and the input x gives Wx + sigma * |x| * U e. The columns of U
    are W's top left singular vectors, and e is standard normal noise that is new for each token.

    Args:
        passes: The engine's `ForcedPasses`, which runs the model over given tokens. Elsewhere in
            this module, a *pass* is one replay of an answer, under one draw of noise.
        sigma: The size of the noise.
        rank: The number of columns of U.
    """

    def __init__(self, passes: ForcedPasses, sigma: float, rank: int) -> None:
        self.passes = passes
        self.rank = rank
        runner = passes.runner
        self.projections = find_projections(runner.architecture.blocks, runner.model.config)
        # For each projection, sigma * U, transposed to [rank, outputs].
        self.directions = [
            sigma * projection.top_directions(rank).T for projection in self.projections
        ]

    @torch.inference_mode()
    def scores(
        self,
        prompt: list[int],
        tokens: list[int],
        seeds: Sequence[int | None],
        forced: range = range(0),
    ) -> list[float]:
        """Return an answer's total, aleatoric and epistemic uncertainty, summed over its tokens.

        Args:
            prompt: The prompt's tokens.
            tokens: The generated tokens.
            seeds: The seed of each pass's noise, or None for a pass without noise.
            forced: The indices of forced tokens. They are read, but left out of the sums.

        Raises:
            MemoryError: If the answer does not fit in memory even one pass at a time.
        """
        # Each pass gets a sequence object of its own, and sequences are hashed by identity. The
        # last token is not fed in, since nothing is predicted from it.
        seed_by_sequence = {ForcedSequence.from_answer(prompt, tokens[:-1]): seed for seed in seeds}
        read_batch = partial(self._read_batch, seed_by_sequence)
        # The order in which the passes come back does not matter, since only their means are used.
        states_by_pass = [
            states for _, states in self.passes.run(list(seed_by_sequence), read_batch)
        ]
        # `run` leaves out a sequence that does not fit.
        if len(states_by_pass) < len(seeds):
            raise MemoryError("the trace does not fit")

        chosen = [index for index in range(len(tokens)) if index not in forced]
        chosen_states = [states[chosen] for states in states_by_pass]
        total, aleatoric = self._summed_entropies(chosen_states).tolist()
        return [total, aleatoric, total - aleatoric]

    def _read_batch(
        self, seed_by_sequence: dict[ForcedSequence, int | None], batch: list[ForcedSequence]
    ) -> Sequence[Tensor]:
        """Run a batch of passes, and return each one's inputs [T, d] to the model's output head.

        These are far smaller than logits. They are kept on the CPU, so that a GPU with little free
        memory can run the passes one after the other.
        """
        generators = []
        for sequence in batch:
            seed = seed_by_sequence[sequence]
            generators.append(None if seed is None else np.random.default_rng(seed))

        parts = []
        # The model reads a chunk of positions at a time, each inside `_adding_noise`.
        for chunk in self.passes.chunks(batch, partial(self._adding_noise, generators)):
            # `output_mask` marks the positions that predict a generated token. It is the same in
            # every row, since all passes read the same tokens.
            parts.append(chunk.head_inputs[:, chunk.output_mask[0]].cpu())
        return torch.cat(parts, dim=1).unbind()

    def _summed_entropies(self, states_by_pass: Sequence[Tensor]) -> Tensor:
        """Return the total and the aleatoric uncertainty [2], from each pass's head inputs [T, d].

        Logits are large, so they are made for only a few tokens at a time.
        """
        runner = self.passes.runner
        n_passes = len(states_by_pass)
        n_tokens = len(states_by_pass[0])
        # `chunk` is the most positions whose logits may be held at once, over all passes.
        step = max(1, self.passes.chunk // n_passes)

        sums = torch.zeros(2, dtype=torch.float64)
        for start in range(0, n_tokens, step):
            stacked_states = torch.cat([states[start : start + step] for states in states_by_pass])
            # This context lets the runner use weights that it has packed for faster products.
            with runner.packed_weights.activated():
                logits = runner.logits(stacked_states)  # [passes * step, V]
            logprobs = logits.log_softmax(-1, dtype=torch.float32).unflatten(0, (n_passes, -1))
            sums += decompose(logprobs).cpu().double().sum(dim=0)
            del logits, logprobs  # Free them before the next ones are made.
        return sums

    @contextmanager
    def _adding_noise(
        self, generators: Sequence[np.random.Generator | None], output_mask: Tensor
    ) -> Iterator[None]:
        """Add noise to every projection while one chunk is read.

        Each pass draws its noise token by token, so neither chunks nor batches change it.

        Args:
            generators: Each pass's random generator, or None for a pass without noise.
            wanted: [passes, positions] The positions that get noise.
        """
        # The noise is [passes, positions, projections, rank].
        noise = np.zeros((*output_mask.shape, len(self.projections), self.rank), np.float32)
        for pass_noise, is_wanted, generator in zip(
            noise, output_mask.numpy(), generators, strict=True
        ):
            if generator is not None:
                pass_noise[is_wanted] = generator.standard_normal(pass_noise[is_wanted].shape)
        device_noise = torch.from_numpy(noise).to(self.passes.runner.device)

        with ExitStack() as hooks:
            for index, projection in enumerate(self.projections):
                hook = partial(self._perturb, index, device_noise[:, :, index])
                hooks.enter_context(projection.layer.register_forward_hook(hook))
            yield

    def _perturb(
        self, index: int, noise: Tensor, _layer: nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> Tensor:
        """Return the output of projection `index`, plus sigma * |x| * U e. This is a forward hook.

        `noise` is e, with the shape [passes, positions, rank].
        """
        # A model can be spread over several devices. The directions move once, and stay there.
        self.directions[index] = self.directions[index].to(output.device)
        input_norms = torch.linalg.vector_norm(inputs[0], dim=-1, keepdim=True, dtype=torch.float32)
        scaled_noise = input_norms.to(output.device) * noise.to(output.device)
        shift = scaled_noise @ self.directions[index]
        # The sum is taken in float32, and then rounded to the model's precision.
        return shift.add_(output).to(output.dtype)
