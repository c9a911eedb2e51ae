"""Faster products on a CPU.

The weights are laid out for oneDNN's kernels once, and not again in every product. Without
bfloat16 kernels, torch's own is no faster for many rows than for a few, so such weights are widened
to float32: once if memory holds the copy, and else as they are used.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lm_eval_uspace.model.kernels import has_bfloat16_kernels
from lm_eval_uspace.model.memory import free_bytes

TYPICAL_ROWS = 32
FEWEST_ROWS_TO_WIDEN = 4
WIDENED_AT_ONCE = 2**21  # Weights, few enough to stay in the processor's cache.
Forward = Callable[[Tensor], Tensor]


class PackedWeights:
    """Faster forward functions for a model's linear layers, where there are any."""

    def __init__(self, model: nn.Module) -> None:
        layers = [one for one in model.modules() if type(one) is nn.Linear and _packable(one)]
        self.forwards = _fast_forwards(layers) if layers and _has_onednn() else {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Only for a while: stock tasks and backward passes get the model as it was."""
        layers = [layer for layer in self.forwards if "forward" not in vars(layer)]
        for layer in layers:
            vars(layer)["forward"] = self.forwards[layer]
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]


def _fast_forwards(layers: list[nn.Linear]) -> dict[nn.Module, Forward]:
    narrow = [layer for layer in layers if layer.weight.dtype == torch.bfloat16]
    to_widen = set() if has_bfloat16_kernels() else set(narrow)
    # Packing makes a second copy, which must leave room for the cache.
    size = sum(layer.weight.nbytes * (1 + (layer in to_widen)) for layer in layers)
    if 2 * size > free_bytes(torch.device("cpu")):
        return {layer: partial(_widened_linear, layer) for layer in to_widen}
    return {layer: _packed(layer, widen=layer in to_widen) for layer in layers}


def _packed(layer: nn.Linear, *, widen: bool) -> Forward:
    dtype = torch.float32 if widen else layer.weight.dtype
    weight = _pack(layer.weight.to(dtype))
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(inputs: Tensor) -> Tensor:
        if dtype == torch.float32 and inputs.shape[:-1].numel() < FEWEST_ROWS_TO_WIDEN:
            return nn.functional.linear(inputs, layer.weight, layer.bias)
        return _linear(weight, bias, inputs.to(dtype).contiguous()).to(inputs.dtype)

    return forward


def _widened_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Sums in float32 and rounds once, as the bfloat16 kernels do."""
    if inputs.shape[:-1].numel() < FEWEST_ROWS_TO_WIDEN:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    wide = inputs.float().contiguous()
    out = inputs.new_empty(*inputs.shape[:-1], len(layer.weight))
    step = max(1, WIDENED_AT_ONCE // inputs.shape[-1])
    for start in range(0, len(layer.weight), step):
        piece = slice(start, start + step)
        bias = None if layer.bias is None else layer.bias.detach()[piece].float()
        out[..., piece] = _linear(layer.weight.detach()[piece].float(), bias, wide)
    return out


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


def _linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _packable(module: nn.Linear) -> bool:
    return (
        "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and module.weight.is_cpu
        and module.weight.dtype in (torch.bfloat16, torch.float32)
    )


def _has_onednn() -> bool:
    names = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    return all(hasattr(torch.ops.mkldnn, name) for name in names)
