"""Compute `row @ J` for many rows and passages with backward passes, where J is the lens.

A *row* is any vector of size d, the size of a hidden state. If a backward pass starts with the row
as the gradient of the last block's output, it arrives at an earlier block as `row @ J`. This is
called *pulling back* the row to that block. J depends on the text that the model reads, and here a
*passage* is one such text. The gradient with which a backward pass starts is its `cotangent`.

`pullback` runs one batch of passages. `Pullbacks` divides a whole fit into such batches, and saves
each backward pass as it ends, so that an interrupted fit can resume.
"""

import hashlib
import math
import shutil
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from lm_eval_uspace.model.architecture import Architecture, block_output, input_device
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.lens.backward import OUT_OF_MEMORY_MESSAGE, backward
from lm_eval_uspace.model.memory import free_unused_memory, is_out_of_memory
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.utils.console import progress_bar
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import digest

FIRST_POSITION = 16
"""The lens ignores a passage's last token and all tokens before this position.

Both are part of the method's definition in docs/reference/method.md.
"""
BATCH_SIZE = 8
"""The number of passages in a batch. Their activations take about 5 GB in a 30B model."""

Pull = Callable[[Tensor, list[int]], Tensor]
"""A function that runs one backward pass over a batch of passages.

It takes a row for each passage, [passages, d], and the blocks to pull them back to. It returns
[blocks, passages, d].
"""
_BlockOutput = Tensor | tuple[Tensor, ...]
"""What a block returns: its hidden states, or a tuple that starts with them."""


class RowsToPull(NamedTuple):
    """A request to pull back each of some rows, [rows, d], on every passage and to these blocks."""

    rows: Tensor
    blocks: list[int]


class _BackwardPass(NamedTuple):
    """The input of one backward pass: one row for each passage of a batch, and the blocks."""

    rows: Tensor
    """[batch, d]"""
    blocks: list[int]


def pullback(architecture: Architecture, blocks: Sequence[int], batch: list[list[int]]) -> Pull:
    """Run a batch of passages forward, and return a function that pulls rows back through it.

    That function can be called many times, with any of `blocks`.
    """
    block_states: dict[int, Tensor] = {}
    final_states = []  # A hook appends the last block's output to this list.

    def keep_block_states(
        block: int, _module: object, _inputs: object, output: _BlockOutput
    ) -> _BlockOutput:
        states = block_output(output)
        if block == min(blocks):
            # The weights are frozen, so nothing requires a gradient yet. Start the autograd graph
            # at the earliest block, since no backward pass goes further back.
            states = states.detach().requires_grad_()
        block_states[block] = states
        passed_on = states.clone()  # A copy, in case the next block works in place.
        return passed_on if isinstance(output, Tensor) else (passed_on, *output[1:])

    def keep_final_states(_module: object, _inputs: object, output: _BlockOutput) -> None:
        final_states.append(block_output(output))

    # Pad each passage by repeating its last token. No attention mask is needed, because in a causal
    # model the padding cannot affect earlier positions.
    length = max(len(ids) for ids in batch)
    padded = torch.tensor([ids + [ids[-1]] * (length - len(ids)) for ids in batch])
    # cuDNN's attention kernel has given corrupt output. Turning it off for the forward pass is
    # enough, because the backward pass uses the kernel that the forward pass chose.
    with ExitStack() as hooks, torch.enable_grad(), no_cudnn_attention():
        for block in blocks:
            hook = partial(keep_block_states, block)
            hooks.enter_context(architecture.blocks[block].register_forward_hook(hook))
        hooks.enter_context(architecture.blocks[-1].register_forward_hook(keep_final_states))
        architecture.backbone(
            input_ids=padded.to(input_device(architecture.backbone)), use_cache=False
        )
    # The last block's output, from which every backward pass starts.
    target = final_states[-1]  # [passages, length, d]
    # A passage's span is the range of its positions that the lens covers.
    spans = [slice(FIRST_POSITION, len(ids) - 1) for ids in batch]

    def pull(rows: Tensor, wanted_blocks: list[int]) -> Tensor:
        # J is summed over the output positions of the span, and averaged over its input positions.
        # Setting the last block's gradient to the row at every position of the span gives the sum.
        # After the backward pass, each earlier block's gradient is averaged over the span.
        rows = rows.to(target.dtype).to(target.device)  # Cast first, since MPS has no float64.
        cotangent = torch.zeros_like(target)
        for index, (span, row) in enumerate(zip(spans, rows, strict=True)):
            cotangent[index, span] = row
        inputs = [block_states[block] for block in wanted_blocks]
        by_block = []
        for gradient in backward(target, inputs, cotangent):
            means = [gradient[index, span].float().mean(0) for index, span in enumerate(spans)]
            by_block.append(torch.stack(means).cpu())
        return torch.stack(by_block)

    return pull


class Pullbacks:
    """Pulls rows back on many passages, in batches that fit in memory.

    Args:
        architecture: The parts of the loaded model.
        folder: Where each finished backward pass is saved, and found again after an interruption.
            With None, nothing is saved.
    """

    def __init__(self, architecture: Architecture, folder: Path | None) -> None:
        self.architecture = architecture
        self.folder = folder
        self.batch_size = BATCH_SIZE

    def pull_same_rows(
        self, rows: Tensor, blocks: list[int], passages: list[list[int]], label: str
    ) -> Tensor:
        """Pull the same rows back to several blocks, which then share each backward pass.

        Args:
            rows: [rows, d]
            blocks: The blocks to pull them back to.
            passages: The token ids of each passage.
            label: The text of the progress bar.

        Returns:
            [blocks, passages, rows, d] in float64.
        """
        request = RowsToPull(rows, blocks)
        # One backward pass can pull one row back on several passages, or several rows on one
        # passage. Batching the longer of the two lists keeps the batches full.
        if len(rows) <= len(passages):
            work = partial(self._batch_by_passages, [request], passages)
        else:
            work = partial(self._batch_by_rows, request, passages)
        return self._run_within_memory(work, label)

    def pull_rows_per_block(
        self, rows_by_block: dict[int, Tensor], passages: list[list[int]], label: str
    ) -> Tensor:
        """Pull different rows back to each block. The blocks share only the forward passes.

        The work is batched by passages. A fit has only four rows for each block, one for each
        category of doubt, and so few rows would not fill a batch.

        Returns:
            [blocks, passages, rows, d] in float64.
        """
        requests = [RowsToPull(rows, [block]) for block, rows in rows_by_block.items()]
        return self._run_within_memory(partial(self._batch_by_passages, requests, passages), label)

    def delete_saved_passes(self) -> None:
        """Remove the folder, once the fit's result is stored."""
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)

    def _run_within_memory(self, work: Callable[[tqdm], Tensor], label: str) -> Tensor:
        """Call `work` with a progress bar, and again at half the batch size if memory runs out."""
        while True:
            try:
                with progress_bar(desc=label) as bar:
                    return work(bar).double()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            # Memory is freed only after the `except` clause. Inside it, the error's traceback would
            # keep the failed attempt's tensors alive.
            if self.batch_size == 1:
                raise UspaceError(OUT_OF_MEMORY_MESSAGE)
            self.batch_size //= 2
            free_unused_memory()

    def _batch_by_passages(
        self, requests: list[RowsToPull], passages: list[list[int]], bar: tqdm
    ) -> Tensor:
        """Batch several passages, and pull one row back on all of them in each backward pass.

        Returns:
            [blocks, passages, rows, d], with the blocks of all requests in their order.
        """
        bar.total = len(passages) * sum(len(request.rows) for request in requests)
        by_batch = []
        for start in range(0, len(passages), self.batch_size):
            batch = passages[start : start + self.batch_size]
            passes = []
            for request in requests:
                for row in request.rows:
                    # Repeat the row for each passage of the batch: [d] becomes [batch, d].
                    passes.append(_BackwardPass(row.expand(len(batch), -1), request.blocks))
            results = self._run_passes(batch, passes, bar)  # Each is [blocks, batch, d].
            # The results are in the order of `passes`. Group them by request again.
            by_request = []
            for request in requests:
                by_row = [results.pop(0) for _ in request.rows]
                by_request.append(torch.stack(by_row, dim=2))  # [blocks, batch, rows, d]
            by_batch.append(torch.cat(by_request, dim=0))
        return torch.cat(by_batch, dim=1)

    def _batch_by_rows(self, request: RowsToPull, passages: list[list[int]], bar: tqdm) -> Tensor:
        """Batch copies of one passage, so that one backward pass pulls back a row on each copy.

        Returns:
            [blocks, passages, rows, d]
        """
        row_count = len(request.rows)
        size = min(self.batch_size, row_count)
        # All backward passes share one forward pass of `size` copies, so each needs exactly `size`
        # rows. The first rows are repeated as padding: 13 rows in passes of 8 need 3 more.
        pass_count = math.ceil(row_count / size)
        padding_count = pass_count * size - row_count
        padded_rows = torch.cat([request.rows, request.rows[:padding_count]])
        passes = [_BackwardPass(rows, request.blocks) for rows in padded_rows.split(size)]
        bar.total = len(padded_rows) * len(passages)
        by_passage = []
        for ids in passages:
            results = self._run_passes([ids] * size, passes, bar)  # Each is [blocks, size, d].
            by_passage.append(torch.cat(results, dim=1))
        return torch.stack(by_passage, dim=1)[:, :, :row_count]  # Drop the padding rows.

    def _run_passes(
        self, batch: list[list[int]], passes: list[_BackwardPass], bar: tqdm
    ) -> list[Tensor]:
        """Return the result of each backward pass on one batch.

        If a pass was saved earlier, its result is read from the file and not computed again.
        """
        all_blocks: set[int] = set()
        for backward_pass in passes:
            all_blocks.update(backward_pass.blocks)
        pull = None  # The forward pass is skipped if all results were saved.
        results = []
        for backward_pass in passes:
            artifact = self._artifact(batch, backward_pass)
            whole_array = slice(None)
            saved = artifact.read_array(whole_array) if artifact else None
            if saved is not None:
                result = torch.tensor(saved)
            else:  # The pass was not saved, or its file is damaged.
                if pull is None:
                    pull = pullback(self.architecture, sorted(all_blocks), batch)
                result = pull(backward_pass.rows, backward_pass.blocks)
                if artifact:
                    artifact.write_array(result.numpy())
            results.append(result)
            bar.update(len(backward_pass.rows))
        return results

    def _artifact(self, batch: list[list[int]], backward_pass: _BackwardPass) -> Artifact | None:
        """Return a pass's file, named by a hash of its inputs, or None if there is no `folder`."""
        if self.folder is None:
            return None
        rows_sha256 = hashlib.sha256(backward_pass.rows.contiguous().numpy().data).hexdigest()
        key = digest([batch, backward_pass.blocks, rows_sha256])
        # The file's name has only the start of the hash. The whole hash is stored in the file.
        return Artifact(self.folder / f"{key[:24]}.safetensors", key)
