"""The forward passes of the TokUR baseline: replays with low-rank noise in the attention layers.

`tokur.py` calls `NoisyPasses.scores` for each answer. The answer is replayed several times, with
different noise on the query and value projections. At each token, the entropy of the passes' mean
distribution is the *total* uncertainty, and the mean of their entropies is the *aleatoric* part.
Their difference is the *epistemic* part, which measures how much the passes disagree.

In shapes, T is the number of generated tokens, d the width of the hidden state, and V the size of
the vocabulary. A *pass* is one replay of an answer, under one draw of noise. *Head inputs* are the
hidden states that the model's output head turns into logits.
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
    """Replays answers with noise, which hooks add to the layers' outputs. No weight is changed.

    A projection with the weight W and the input x normally gives Wx. A hook adds sigma * |x| * U e,
    where |x| is the Euclidean norm of x. The columns of U are the left singular vectors of W with
    the largest singular values, and e is standard normal noise that is drawn anew for each token.

    Args:
        replayer: The part of the engine that runs the model over given tokens.
        sigma: The size of the noise.
        rank: The number of columns of U.
    """

    def __init__(self, replayer: ForcedPasses, sigma: float, rank: int) -> None:
        self.replayer = replayer
        self.rank = rank
        runner = replayer.runner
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
            seeds: One entry for each pass: the seed of its noise, or None for no noise. TokUR runs
                its first pass without noise.
            forced: The indices in `tokens` of those that we inserted, by default none. The model
                reads these tokens but did not choose them, so the sums skip them.

        Raises:
            MemoryError: If the answer does not fit in memory even one pass at a time.
        """
        fed_tokens = tokens[:-1]  # Nothing is predicted from the last token.
        # A `ForcedSequence` holds all the tokens of one teacher-forced pass. It is hashed by
        # identity, so the passes are distinct keys although their tokens are equal.
        seed_by_sequence = {ForcedSequence.from_answer(prompt, fed_tokens): seed for seed in seeds}
        read_batch = partial(self._read_batch, seed_by_sequence)
        # `run` groups the sequences into batches, and calls `read_batch` on each. The order of its
        # results does not matter, since only means over the passes are used.
        finished = self.replayer.run(list(seed_by_sequence), read_batch)
        head_inputs_by_pass = [head_inputs for _sequence, head_inputs in finished]
        # `run` leaves out a sequence that does not fit in memory.
        if len(head_inputs_by_pass) < len(seeds):
            raise MemoryError("the trace does not fit")

        unforced = [index for index in range(len(tokens)) if index not in forced]
        unforced_inputs = [head_inputs[unforced] for head_inputs in head_inputs_by_pass]
        total, aleatoric = self._summed_entropies(unforced_inputs).tolist()
        return [total, aleatoric, total - aleatoric]

    def _read_batch(
        self, seed_by_sequence: dict[ForcedSequence, int | None], batch: list[ForcedSequence]
    ) -> Sequence[Tensor]:
        """Run a batch of passes, and return each pass's head inputs [T, d].

        Head inputs are far smaller than logits. They are moved to the CPU, so that a GPU with
        little free memory can run the passes one after the other.
        """
        generators = []
        for sequence in batch:
            seed = seed_by_sequence[sequence]
            generators.append(None if seed is None else np.random.default_rng(seed))

        parts = []
        # `chunks` feeds the model a few hundred positions at a time, and runs the model on each
        # such chunk inside `with noise_context(output_mask)`.
        noise_context = partial(self._adding_noise, generators)
        for chunk in self.replayer.chunks(batch, noise_context):
            # `output_mask` marks the positions that predict a generated token. It is the same in
            # every row, since all passes read the same tokens.
            parts.append(chunk.head_inputs[:, chunk.output_mask[0]].cpu())
        return torch.cat(parts, dim=1).unbind()  # [passes, T, d] becomes a tuple of [T, d].

    def _summed_entropies(self, head_inputs_by_pass: Sequence[Tensor]) -> Tensor:
        """Return the total and the aleatoric uncertainty [2], from each pass's head inputs [T, d].

        Logits are large, so they are made for only a few tokens at a time.
        """
        runner = self.replayer.runner
        n_passes = len(head_inputs_by_pass)
        n_tokens = len(head_inputs_by_pass[0])
        max_positions = self.replayer.chunk  # How many positions' logits may be held at once.
        tokens_per_step = max(1, max_positions // n_passes)

        sums = torch.zeros(2, dtype=torch.float64)
        for start in range(0, n_tokens, tokens_per_step):
            end = start + tokens_per_step
            stacked = torch.cat([inputs[start:end] for inputs in head_inputs_by_pass])
            # On a CPU, this context switches the linear layers to faster implementations.
            with runner.packed_weights.activated():
                logits = runner.logits(stacked)  # [passes * tokens_per_step, V]
            logprobs = logits.log_softmax(-1, dtype=torch.float32)
            logprobs = logprobs.unflatten(0, (n_passes, -1))  # [passes, tokens_per_step, V]
            sums += decompose(logprobs).cpu().double().sum(dim=0)
            del logits, logprobs  # Free them before the next ones are made.
        return sums

    @contextmanager
    def _adding_noise(
        self, generators: Sequence[np.random.Generator | None], output_mask: Tensor
    ) -> Iterator[None]:
        """Add noise to every projection while one chunk is read.

        Each pass draws its noise from its own generator, in the order of its tokens. The noise
        therefore does not depend on the chunk size or the batch size.

        Args:
            generators: Each pass's random generator, or None for a pass without noise.
            output_mask: [passes, positions] The positions that predict a generated token. Only
                these positions get noise.
        """
        # The noise is [passes, positions, projections, rank].
        noise = np.zeros((*output_mask.shape, len(self.projections), self.rank), np.float32)
        for pass_noise, mask, generator in zip(noise, output_mask.numpy(), generators, strict=True):
            if generator is not None:
                pass_noise[mask] = generator.standard_normal(pass_noise[mask].shape)
        device_noise = torch.from_numpy(noise).to(self.replayer.runner.device)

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
        # A model can be spread over several devices. The directions are moved to this layer's
        # device and stored there, so that only the first call copies them.
        self.directions[index] = self.directions[index].to(output.device)
        input_norms = torch.linalg.vector_norm(inputs[0], dim=-1, keepdim=True, dtype=torch.float32)
        scaled_noise = input_norms.to(output.device) * noise.to(output.device)
        shift = scaled_noise @ self.directions[index]
        # The sum is taken in float32, and then rounded to the model's precision.
        return shift.add_(output).to(output.dtype)
