"""Run a backward pass through a model that was loaded for inference.

`ready_for_backward` prepares the model's weights. `backward` runs one pass, and turns a failure
into an error that tells the user what to do. They are used to fit the lens and check its gradients.
"""

import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lm_eval_uspace.model.kernels import has_bfloat16_kernels, no_cudnn_attention
from lm_eval_uspace.model.memory import free_bytes, is_out_of_memory
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

# The error that a caller of `backward` reports if memory runs out even with its smallest batch.
OUT_OF_MEMORY_MESSAGE = (
    "Out of memory in the lens fit, with a single passage. Spread the model with "
    "parallelize=True, or run with lens=off and add the lens later."
)
WITHOUT_A_FIT_ADVICE = (
    "Fit on the full weights with `uspace lens MODEL --out FILE` and pass lens=FILE, pass a "
    "published lens as lens=hf://repo@revision/file, or run with lens=off."
)
# fla is the package flash-linear-attention, whose kernels run some models' recurrent layers.
WITHOUT_FLA_ADVICE = (
    "Or run `uspace lens MODEL --out FILE` in an environment without fla, and pass lens=FILE."
)


def backward(
    output: Tensor, inputs: list[Tensor], cotangent: Tensor, *, allow_unused: bool = False
) -> tuple[Tensor, ...]:
    """Return the gradient of `(output * cotangent).sum()` for each input.

    The autograd graph is kept, so that the caller can pass the same `output` with other cotangents.

    With `allow_unused`, an input that `output` does not depend on gets None instead of a gradient.
    Like PyTorch's own annotation, the return type does not show this case.

    Raises:
        UspaceError: If the backward pass fails. An out-of-memory error is re-raised unchanged,
            so that the caller can handle it.
    """
    try:
        # cuDNN's attention kernel is slow on varying lengths, and has given corrupt output.
        with no_cudnn_attention(), warnings.catch_warnings():
            # On a GPU, torch warns that its backward thread has no CUDA context yet. It then sets
            # one itself, so the warning asks nothing of the user.
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current")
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
    """Return advice for the user, based on the error's text and on the package that raised it."""
    # Triton compiles fla's kernels, and Hopper is a generation of NVIDIA's GPUs.
    if "Triton" in str(error) and "Hopper" in str(error):
        return (
            "fla (flash-linear-attention) refuses this pass on a Hopper GPU, such as an H100, "
            "since Triton 3.4 to 3.7.0 computes it wrongly. Install tilelang, or upgrade to Triton "
            f"3.7.1 and the latest fla. {WITHOUT_FLA_ADVICE}"
        )
    for frame, _line in traceback.walk_tb(error.__traceback__):
        if frame.f_globals.get("__name__", "").startswith("fla."):
            return (
                f"The error is from fla (flash-linear-attention). Upgrade it. {WITHOUT_FLA_ADVICE}"
            )
    return f"Quantised models often have no backward pass. {WITHOUT_A_FIT_ADVICE}"


@contextmanager
def ready_for_backward(module: nn.Module) -> Iterator[None]:
    """Temporarily freeze a model's weights, and convert them to float32 if that is faster.

    Freezing saves memory: with trainable weights, autograd would keep every block's activations.
    """
    trainable = [parameter for parameter in module.parameters() if parameter.requires_grad]
    originals = [(tensor, tensor.data) for tensor in _tensors_to_upcast(module)]
    try:
        module.requires_grad_(False)
        for tensor, original_data in originals:
            tensor.data = original_data.float()
        yield
    finally:
        for tensor, original_data in originals:
            tensor.data = original_data
        for parameter in trainable:
            parameter.requires_grad_()


def _tensors_to_upcast(module: nn.Module) -> list[Tensor]:
    """Return the bfloat16 tensors to convert to float32 for the lens fit, or [] to convert none.

    Converting helps only on a CPU without bfloat16 kernels. On such a CPU, a pass in bfloat16 takes
    three times as long as one in float32.
    """
    tensors = [*module.parameters(), *module.buffers()]
    in_bfloat16 = [tensor for tensor in tensors if tensor.dtype == torch.bfloat16]
    all_on_cpu = all(tensor.is_cpu for tensor in tensors)
    # Quantised weights use subclasses of these types, and their `.data` cannot simply be replaced.
    all_plain = all(type(tensor) in (Tensor, nn.Parameter) for tensor in tensors)
    can_upcast = bool(in_bfloat16) and all_on_cpu and all_plain
    if not can_upcast or has_bfloat16_kernels():
        return []
    bfloat16_bytes = sum(tensor.nbytes for tensor in in_bfloat16)
    float32_bytes = 2 * bfloat16_bytes
    activation_bytes = bfloat16_bytes  # A rough allowance.
    if float32_bytes + activation_bytes > free_bytes(torch.device("cpu")):
        logger.info(
            "The fit stays in bfloat16, which is slow here: a float32 copy does not fit in memory."
        )
        return []
    return in_bfloat16
