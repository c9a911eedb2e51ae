"""On a CPU, lay bfloat16 weights out for oneDNN once, and not again in every matrix product."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lm_eval_uspace.engine.memory import free_bytes

TYPICAL_ROWS = 32


class PackedWeights:
    """A second copy of the weights, so it is made only where half the free memory holds it."""

    def __init__(self, model: nn.Module) -> None:
        layers = [module for module in model.modules() if _packable(module)]
        size = sum(layer.get_parameter("weight").nbytes for layer in layers)
        if not layers or not _supported() or 2 * size > free_bytes(torch.device("cpu")):
            layers = []
        self.packed = {layer: _pack(layer.get_parameter("weight")) for layer in layers}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Only for a while: stock tasks and backward passes get the model as it was."""
        layers = [layer for layer in self.packed if "forward" not in vars(layer)]
        for layer in layers:
            vars(layer)["forward"] = partial(_linear, self.packed[layer], layer.bias)
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]


def _pack(weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight.detach(), TYPICAL_ROWS)


def _linear(weight: Tensor, bias: Any, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _packable(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear
        and "forward" not in vars(module)
        and type(module.weight) is nn.Parameter
        and (module.weight.device.type, module.weight.dtype) == ("cpu", torch.bfloat16)
    )


def _supported() -> bool:
    names = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    present = all(hasattr(torch.ops.mkldnn, name) for name in names)
    return present and bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
