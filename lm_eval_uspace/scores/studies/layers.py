"""The layer study: A-cone and U-Lens of the same answers, read out at several blocks.

`uspace study layers` runs `LayerStudy`. It fits a basis at each block, replays every answer up to
its read-out token, and stores both scores for each block, under names such as `ulens@12`. The
report then shows how much the choice of block matters.

In shapes, d is the width of the hidden state, and 4 is the number of directions in a basis. A
`TraceRef` points to one stored answer, whose trace is read from disk only when it is needed.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, ScoringMethod, TraceResults
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, split_by_cell, total_tokens
from lm_eval_uspace.scores.single_pass import think_entropy
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.settings import BasisSettings
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER
from lm_eval_uspace.store.trace import cone_norm
from lm_eval_uspace.utils.files import Json

DEFAULT_BLOCK_COUNT = 8
"""How many blocks are studied if the user names none."""
GROUP_SIZE = 1024
"""How many answers' tokens are held in memory at once."""


class LayerStudy(ScoringMethod):
    """The method that computes A-cone and U-Lens at each of the chosen blocks."""

    name = "layers"
    root = STUDIES_FOLDER  # The subfolder of a cell that holds the results.
    passes = 1  # The number of extra forward passes for each answer.

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        # The option `lens` may name a file with a lens or a basis. Such a file is for one block
        # only, so we override the option and fit a lens at each block. Set the option before
        # reading `scoring.recorder`, because the first read creates the recorder from `model_args`.
        scoring.model_args["lens"] = "fit"
        self.recorder = scoring.recorder
        architecture = self.recorder.spec.architecture
        # The default read-out block is the one that the paper reads, at two thirds of the depth.
        self.papers_block = architecture.readout_block(chosen=None)
        # `options.blocks` holds the blocks that the user named on the command line, if any.
        requested = self.options.blocks or self._default_blocks(len(architecture.blocks))
        # Given a block, `readout_block` returns it, or raises an error if the model lacks it.
        self.blocks = sorted({architecture.readout_block(block) for block in requested})

    def _default_blocks(self, n_blocks: int) -> list[int]:
        """Return evenly spaced blocks, with one of them moved so that it is the paper's block."""
        # For 36 blocks these are 4, 8, ..., 32, which leaves out both ends of the model.
        blocks = {
            n_blocks * step // (DEFAULT_BLOCK_COUNT + 1)
            for step in range(1, DEFAULT_BLOCK_COUNT + 1)
        }
        nearest = min(blocks, key=lambda block: abs(block - self.papers_block))
        blocks.remove(nearest)
        return [*blocks, self.papers_block]

    def value_names(self) -> list[str]:
        """Return the names of both scores at each block."""
        names = []
        for block in self.blocks:
            names += [f"a_cone@{block}", f"ulens@{block}"]
        return names

    def settings(self, cell: Cell) -> Json:
        """Return the settings to store with the results. They are the same for every cell."""
        # `recipe` holds the settings of a basis's fit, such as hashes of its words and passages.
        recipe = self.recorder.basis_maker.recipe
        # `papers_block` affects no value. It is stored so that the report can mark that block.
        return {"blocks": self.blocks, "papers_block": self.papers_block, "basis": recipe}

    def estimate(self, trace_refs: Sequence[TraceRef]) -> str:
        """Describe for the user how much work the study needs for these answers."""
        block_list = ", ".join(map(str, self.blocks))
        n_passages = len(self.recorder.basis_maker.passages)
        return (
            f"a lens fit on {n_passages} passages at each of the blocks {block_list}, unless it "
            f"is cached, and one replay of {total_tokens(trace_refs):,} tokens"
        )

    def compute(self, trace_refs: Sequence[TraceRef]) -> TraceResults:
        """Fit the bases, and yield each answer's scores at all blocks."""
        bases = self._bases()
        for cell_refs in split_by_cell(trace_refs):
            prompts = [trace_ref.prompt_ids.tolist() for trace_ref in cell_refs]
            # `ForcedPasses` replays answers in batches. It gets all prompts of the cell, so that it
            # can compute their common prefix only once.
            passes = ForcedPasses(self.recorder.forced_runner, prompts)
            for start in range(0, len(cell_refs), GROUP_SIZE):
                yield from self._replay_group(passes, cell_refs[start : start + GROUP_SIZE], bases)

    def _replay_group(
        self, passes: ForcedPasses, trace_refs: Sequence[TraceRef], bases: np.ndarray
    ) -> TraceResults:
        """Replay some answers of one cell up to their read-out tokens, and yield their scores."""
        refs_by_sequence = {}
        entropies = {}
        for trace_ref in trace_refs:
            trace = trace_ref.trace()
            # `trace.readout` is the index of the read-out token among the generated tokens.
            tokens = trace.token_ids[: trace.readout + 1].tolist()
            sequence = ForcedSequence.from_answer(trace.prompt_ids.tolist(), tokens)
            refs_by_sequence[sequence] = trace_ref
            # U-Lens is A-cone times this mean entropy, which does not depend on the block.
            entropies[trace_ref] = think_entropy(trace)

        # `passes.run` forms batches, calls `read_batch` on each, and yields each sequence's result.
        read_batch = partial(self._last_states, passes)
        for sequence, states in passes.run(list(refs_by_sequence), read_batch):
            trace_ref = refs_by_sequence[sequence]
            # Project each block's state onto its basis: [blocks, d], [blocks, d, 4] -> [blocks, 4].
            coordinates = np.einsum("bd,bdk->bk", states.numpy(), bases)
            values = []  # In the order of `value_names`.
            for a_cone in cone_norm(coordinates).tolist():  # One A-cone for each block.
                ulens = a_cone * entropies[trace_ref]
                values += [a_cone, ulens]
            yield trace_ref, MethodResult(values)

    def _bases(self) -> np.ndarray:
        """Return the basis of each block, as [blocks, d, 4].

        The run's stored basis is reused for the run's read-out block, if its fit had the same
        settings as this study's fits.
        """
        run = self.scoring.run
        basis_maker = self.recorder.basis_maker
        bases = {}
        if run.settings.basis == BasisSettings(**basis_maker.recipe):
            bases[run.block] = run.basis
        blocks_to_fit = [block for block in self.blocks if block not in bases]
        # The model is passed as a function, so that its weights load only if a fit is not cached.
        fitted = basis_maker.bases_at_blocks(blocks_to_fit, lambda: self.recorder.loaded.model)
        for block in blocks_to_fit:
            bases[block] = fitted[block].matrix.numpy()
        return np.array([bases[block] for block in self.blocks])

    def _last_states(self, passes: ForcedPasses, batch: list[ForcedSequence]) -> list[Tensor]:
        """Run a batch, and return each sequence's hidden states [blocks, d] at its last token."""
        architecture = passes.runner.architecture
        states = torch.zeros(len(batch), len(self.blocks), architecture.width)
        last_positions = torch.tensor([len(sequence.ids) - 1 for sequence in batch])
        # The model reads the batch a chunk of positions at a time. Hooks fill this dict with each
        # block's output [batch, positions, d] for the current chunk, by its index in `self.blocks`.
        chunk_outputs: dict[int, Tensor] = {}

        def record_output(index: int, _module: object, _inputs: object, output: Tensor) -> None:
            # Keep a copy, in case the next block changes its input in place.
            chunk_outputs[index] = block_output(output).clone()

        with ExitStack() as hooks:
            for index, block in enumerate(self.blocks):
                hook = partial(record_output, index)
                hooks.enter_context(architecture.blocks[block].register_forward_hook(hook))
            # Each step of this loop runs the model on one chunk, which triggers the hooks. We then
            # copy out the last state of each sequence that ends within the chunk.
            for chunk in passes.chunks(batch):
                chunk_width = chunk.output_mask.shape[1]  # The mask is [batch, positions].
                columns = last_positions - chunk.start  # Counted from the chunk's first position.
                ends_in_chunk = (columns >= 0) & (columns < chunk_width)
                rows = ends_in_chunk.nonzero().flatten()  # The indices of those sequences.
                for index, output in chunk_outputs.items():
                    states[rows, index] = output[rows, columns[rows]].float().cpu()
        return list(states)
