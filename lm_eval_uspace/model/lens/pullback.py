"""`row @ J` for many rows and passages: batched backward passes, each saved as it ends."""

import hashlib
import logging
import shutil
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lm_eval_uspace.model.architecture import Architecture, block_output, input_device
from lm_eval_uspace.model.kernels import has_bfloat16_kernels, no_cudnn_attention
from lm_eval_uspace.model.memory import free_bytes, free_unused, is_out_of_memory
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.utils.console import progress_bar
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import digest

logger = logging.getLogger(__name__)

FIRST_POSITION = 16
# Passages in one pass. On a model of 30B parameters their activations take about 5 GB.
BATCH = 8
OUT_OF_MEMORY = (
    "Out of memory in the lens fit, with a single passage. Spread the model with "
    "parallelize=True, or run with lens=off and add the lens later."
)
WITHOUT_A_FIT = (
    "Fit on the full weights with `uspace lens MODEL --out FILE` and pass lens=FILE, pass a "
    "published lens as lens=hf://repo@revision/file, or run with lens=off."
)
WITHOUT_FLA = (
    "Or run `uspace lens MODEL --out FILE` in an environment without fla, and pass lens=FILE."
)


Pull = Callable[[Tensor, list[int]], Tensor]
"""From [n, d] rows and some blocks to [blocks, n, d]: each `row @ J` on its own passage."""
Asked = tuple[Tensor, list[int]]
"""Rows, and the blocks to pull them back to."""


def pullback(architecture: Architecture, blocks: Sequence[int], batch: list[list[int]]) -> Pull:
    """Run n passages forward. One backward pass then serves any of these blocks.

    The passages are padded on the right, which changes nothing before it in a causal model.
    """
    sources: dict[int, Tensor] = {}
    targets = []

    def cut(block: int, _module: object, _inputs: object, output: Tensor) -> object:
        source = block_output(output)
        sources[block] = source.detach().requires_grad_() if block == min(blocks) else source
        # A copy, in case the next block works in place.
        copy = sources[block].clone()
        return copy if isinstance(output, Tensor) else (copy, *output[1:])

    def keep(_module: object, _inputs: object, output: Tensor) -> None:
        targets.append(block_output(output))

    width = max(map(len, batch))
    ids = torch.tensor([one + one[-1:] * (width - len(one)) for one in batch])
    # The backward pass follows the forward's choice of attention.
    with ExitStack() as hooks, torch.enable_grad(), no_cudnn_attention():
        for block in blocks:
            hooks.enter_context(
                architecture.blocks[block].register_forward_hook(partial(cut, block))
            )
        hooks.enter_context(architecture.blocks[-1].register_forward_hook(keep))
        architecture.stack(input_ids=ids.to(input_device(architecture.stack)), use_cache=False)
    target = targets[-1]
    valid = [(row, slice(FIRST_POSITION, len(one) - 1)) for row, one in enumerate(batch)]

    def pull(rows: Tensor, wanted: list[int]) -> Tensor:
        cotangent = torch.zeros_like(target)
        for places, row in zip(valid, rows.to(target.dtype).to(target.device), strict=True):
            cotangent[places] = row
        gradients = backward(target, [sources[block] for block in wanted], cotangent)
        means = ([one[places].float().mean(0) for places in valid] for one in gradients)
        return torch.stack([torch.stack(own).cpu() for own in means])

    return pull


def backward(
    output: Tensor, inputs: list[Tensor], cotangent: Tensor, *, allow_unused: bool = False
) -> tuple[Tensor, ...]:
    """The gradient of `output · cotangent` for each input. The graph stays for further passes.

    With `allow_unused`, an input that the graph does not reach gets None.
    """
    try:
        with no_cudnn_attention():
            return torch.autograd.grad(
                output, inputs, cotangent, retain_graph=True, allow_unused=allow_unused
            )
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise UspaceError(
            f"The backward pass of the fit failed: {error}\n{_cause_and_remedy(error)}"
        ) from error


def _cause_and_remedy(error: RuntimeError) -> str:
    """Explain a failed backward pass, by its message and by the package that raised it."""
    if "Triton" in str(error) and "Hopper" in str(error):
        return (
            "fla (flash-linear-attention) refuses this pass on a Hopper GPU, such as an H100, "
            "since Triton 3.4 to 3.7.0 computes it wrongly. Install tilelang, or upgrade to Triton "
            f"3.7.1 and the latest fla. {WITHOUT_FLA}"
        )
    for frame, _line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("fla."):
            return f"The error is from fla (flash-linear-attention). Upgrade it. {WITHOUT_FLA}"
    return f"Quantised models often have none. {WITHOUT_A_FIT}"


class Pullbacks:
    """With `folder`, a fit that was interrupted finds its finished passes there."""

    def __init__(self, architecture: Architecture, folder: Path | None) -> None:
        self.architecture, self.folder = architecture, folder
        self.batch = BATCH

    def shared(
        self, rows: Tensor, blocks: list[int], passages: list[list[int]], label: str
    ) -> Tensor:
        """[blocks, passages, rows, d] in float64. Each backward pass serves all the blocks."""
        if len(rows) <= len(passages):
            return self._fitting(
                partial(self._passages_together, [(rows, blocks)], passages), label
            )
        return self._fitting(partial(self._rows_together, rows, blocks, passages), label)

    def apart(self, rows: dict[int, Tensor], passages: list[list[int]], label: str) -> Tensor:
        """As `shared`, with other rows for each block, which share only the forward pass."""
        each = [(own, [block]) for block, own in rows.items()]
        return self._fitting(partial(self._passages_together, each, passages), label)

    def _fitting(self, work: Callable[[tqdm], Tensor], label: str) -> Tensor:
        """In smaller batches, if memory runs out."""
        while True:
            try:
                with progress_bar(desc=label) as bar:
                    return work(bar).double()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if self.batch == 1:
                raise UspaceError(OUT_OF_MEMORY)
            self.batch //= 2
            free_unused()

    def _passages_together(
        self, asked: list[Asked], passages: list[list[int]], bar: tqdm
    ) -> Tensor:
        bar.total, parts = len(passages) * sum(len(rows) for rows, _ in asked), []
        for start in range(0, len(passages), self.batch):
            batch = passages[start : start + self.batch]
            each = [(row.expand(len(batch), -1), blocks) for rows, blocks in asked for row in rows]
            pulled = iter(self._passes(batch, each, bar))
            parts.append(torch.cat([torch.stack([next(pulled) for _ in r], 2) for r, _ in asked]))
        return torch.cat(parts, 1)

    def _rows_together(
        self, rows: Tensor, blocks: list[int], passages: list[list[int]], bar: tqdm
    ) -> Tensor:
        """Copies of one passage. The last pass is filled up with the first rows."""
        size = min(self.batch, len(rows))
        filled = torch.cat([rows, rows[: -len(rows) % size]])
        bar.total = len(filled) * len(passages)
        each = [(some, blocks) for some in filled.split(size)]
        pulled = [torch.cat(self._passes([ids] * size, each, bar), 1) for ids in passages]
        return torch.stack(pulled, 1)[:, :, : len(rows)]

    def _passes(self, batch: list[list[int]], each: list[Asked], bar: tqdm) -> list[Tensor]:
        every = sorted({block for _, blocks in each for block in blocks})
        forward = cache(partial(pullback, self.architecture, every, batch))
        pulled = []
        for rows, blocks in each:
            key = digest(
                [batch, blocks, hashlib.sha256(rows.contiguous().numpy().data).hexdigest()]
            )
            artifact = (
                Artifact(self.folder / f"{key[:24]}.safetensors", key) if self.folder else None
            )
            if artifact and (saved := artifact.read_array(slice(None))) is not None:
                pulled.append(torch.tensor(saved))
            else:
                pulled.append(forward()(rows, blocks))
                if artifact:
                    artifact.write_array(pulled[-1].numpy())
            bar.update(len(rows))
        return pulled

    def forget(self) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)


@contextmanager
def ready_for_backward(module: nn.Module) -> Iterator[None]:
    """Frozen, or autograd would keep every block's activations; and in a dtype that is fast."""
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    narrow = [(tensor, tensor.data) for tensor in _to_widen(module)]
    try:
        module.requires_grad_(False)
        for tensor, data in narrow:
            tensor.data = data.float()
        yield
    finally:
        for tensor, data in narrow:
            tensor.data = data
        for parameter in trainable:
            parameter.requires_grad_()


def _to_widen(module: nn.Module) -> list[Tensor]:
    """Without bfloat16 kernels, a CPU takes three times as long in that dtype as in float32."""
    tensors = [*module.parameters(), *module.buffers()]
    narrow = [tensor for tensor in tensors if tensor.dtype == torch.bfloat16]
    is_plain = all(one.is_cpu and type(one) in (Tensor, nn.Parameter) for one in tensors)
    if not narrow or not is_plain or has_bfloat16_kernels():
        return []
    # The copy is twice their size, and activations need as much again as they do.
    if 3 * sum(tensor.nbytes for tensor in narrow) > free_bytes(torch.device("cpu")):
        logger.info("The fit stays in bfloat16, which is slow here: no float32 copy fits.")
        return []
    return narrow
