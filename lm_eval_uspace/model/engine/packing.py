"""Faster linear layers on a CPU, by calling oneDNN (torch's `mkldnn`) directly.

Two things make them faster:

- Packing. oneDNN needs weights in a special memory layout. We convert them once, so that it need
  not do so in every matrix product. This takes a second copy of the weights, so it is done only if
  memory is ample.
- Widening. On a processor without bfloat16 kernels, torch's bfloat16 product is slow for a batch
  of inputs. We therefore convert bfloat16 weights to float32. Packed weights are converted once,
  and unpacked weights are converted piece by piece in every call.

The decode loop and the teacher-forced passes run the model inside `PackedWeights.activated`.

In this module, a *row* is one input vector of a linear layer, so each token of a batch is a row.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from lm_eval_uspace.model.kernels import has_bfloat16_kernels
from lm_eval_uspace.model.memory import free_bytes

# oneDNN tunes its layout to a batch size. We give it this many rows as the typical size.
TYPICAL_ROWS = 32
# With fewer rows than this, oneDNN's float32 product gains no speed. A float32 or widened layer
# then calls torch's `linear` on its original weights. Weights packed in bfloat16 always use oneDNN.
MIN_ROWS_FOR_FLOAT32 = 4
# The number of weights that are widened at a time. It is small enough to fit in the CPU's cache.
WIDENED_AT_ONCE = 2**21
Forward = Callable[[Tensor], Tensor]


class PackedWeights:
    """Faster `forward` functions for those linear layers of a model that are on the CPU.

    Attributes:
        forwards: The function for each layer that has one. It is empty for a model on a GPU.
    """

    def __init__(self, model: nn.Module) -> None:
        # Subclasses are left out, since their `forward` may do more than the product.
        linear_layers = [module for module in model.modules() if type(module) is nn.Linear]
        layers = [layer for layer in linear_layers if _can_pack(layer)]
        self.forwards = _fast_forwards(layers) if layers and _has_onednn() else {}

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Switch the layers to their faster functions within `with`. Calls may be nested.

        The faster functions are only for inference. The original ones are restored afterwards,
        because other code, such as a backward pass, uses the same model.
        """
        # In a nested call, the outer one has switched the layers already, and this list is empty.
        layers = [layer for layer in self.forwards if not _has_replaced_forward(layer)]
        for layer in layers:
            # An attribute of the instance hides the class's method, until it is deleted below.
            vars(layer)["forward"] = self.forwards[layer]
        try:
            yield
        finally:
            for layer in layers:
                del vars(layer)["forward"]


def _fast_forwards(layers: list[nn.Linear]) -> dict[nn.Module, Forward]:
    """Return the faster function of each layer. The weights are packed if memory allows."""
    to_widen = set()
    if not has_bfloat16_kernels():
        to_widen = {layer for layer in layers if layer.weight.dtype == torch.bfloat16}
    packed_bytes = 0
    for layer in layers:
        growth = 2 if layer in to_widen else 1  # float32 takes twice the bytes of bfloat16.
        packed_bytes += layer.weight.nbytes * growth
    # The packed copy may use at most half of the free memory. The rest is for the key-value cache.
    if 2 * packed_bytes > free_bytes(torch.device("cpu")):
        # Without packing, only widening gains speed, so the other layers keep their `forward`.
        return {layer: partial(_widening_forward, layer) for layer in to_widen}
    return {layer: _make_packed_forward(layer, widen=layer in to_widen) for layer in layers}


def _make_packed_forward(layer: nn.Linear, *, widen: bool) -> Forward:
    """Pack a layer's weights, in float32 if `widen`, and return a function that uses them."""
    dtype = torch.float32 if widen else layer.weight.dtype
    weight = layer.weight.to(dtype).detach()
    packed_weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    def forward(inputs: Tensor) -> Tensor:
        if dtype == torch.float32 and _has_few_rows(inputs):
            return nn.functional.linear(inputs, layer.weight, layer.bias)
        return _onednn_linear(inputs.to(dtype).contiguous(), packed_weight, bias).to(inputs.dtype)

    return forward


def _widening_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """Apply a bfloat16 layer, converting one slice of its weight matrix to float32 at a time.

    The precision is the same as with native bfloat16 kernels: the sums are computed in float32,
    and only the result is rounded to bfloat16.
    """
    if _has_few_rows(inputs):
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    output_size, input_size = layer.weight.shape
    wide_inputs = inputs.float().contiguous()
    outputs = inputs.new_empty(*inputs.shape[:-1], output_size)
    outputs_at_once = max(1, WIDENED_AT_ONCE // input_size)
    for start in range(0, output_size, outputs_at_once):
        piece = slice(start, start + outputs_at_once)
        bias = None if layer.bias is None else layer.bias.detach()[piece].float()
        outputs[..., piece] = _onednn_linear(
            wide_inputs, layer.weight.detach()[piece].float(), bias
        )
    return outputs


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    # The last three arguments say that no activation function follows the product.
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")


def _has_few_rows(inputs: Tensor) -> bool:
    row_count = inputs.shape[:-1].numel()  # For [batch, tokens, hidden size], batch * tokens.
    return row_count < MIN_ROWS_FOR_FLOAT32


def _has_replaced_forward(layer: nn.Module) -> bool:
    """Return whether `activated` or a library like accelerate replaced this layer's `forward`."""
    return "forward" in vars(layer)


def _can_pack(layer: nn.Linear) -> bool:
    """Return whether a layer is an ordinary one on the CPU: not offloaded, and not quantised."""
    return (
        not _has_replaced_forward(layer)  # accelerate replaces it to load offloaded weights.
        and type(layer.weight) is nn.Parameter  # Quantised weights use a subclass.
        and layer.weight.is_cpu
        and layer.weight.dtype in (torch.bfloat16, torch.float32)
    )


def _has_onednn() -> bool:
    """Return whether this build of torch has the private oneDNN operators that we call."""
    # `_is_mkldnn_bf16_supported` is not called in this module, but by `has_bfloat16_kernels`.
    names = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
    return all(hasattr(torch.ops.mkldnn, name) for name in names)
