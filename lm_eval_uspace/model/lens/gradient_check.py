"""Check a model's backward pass against its forward pass, before a lens fit relies on it.

Some kernels run outside autograd, such as those of gpt-oss's experts in the 4-bit format MXFP4.
They raise no error, because the gradient still flows through the residual connection. But the fit
then gives a wrong basis. So each block after the read-out block is run alone, for two checks:

- No module is cut off from autograd. A module is *cut off* if its input gets no gradient, although
  changing that input changes the block's output. This check needs no accurate measurement of the
  change, so it finds even one small module in half precision.
- The gradient has the right size: it must agree with a finite difference.

A *cotangent* is the vector from which a backward pass starts: the gradient at the output.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lm_eval_uspace.model.architecture import Architecture, block_output, input_device
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.lens.backward import OUT_OF_MEMORY_MESSAGE, WITHOUT_A_FIT_ADVICE, backward
from lm_eval_uspace.model.memory import is_out_of_memory
from lm_eval_uspace.utils.errors import UspaceError

NUDGE = 1 / 32
"""The size of a *nudge*: a small relative change to a module's input, to see if the output reacts.

It is well above bfloat16's relative rounding error, which is at most 1/256.
"""
LEAST_MOVE = NUDGE / 64
"""How far a nudge must change a token's output for the token to count as *moved*.

The value is relative to the norm of `block(x) - x` at that token. It was chosen far below `NUDGE`,
since one module may contribute only a small part of the block's output.
"""
MOVED_SHARE = 0.9
"""The share of tokens that a nudge must move for a module to count as cut off.

It is normal for a discrete choice to have no gradient, such as the routing of tokens in a mixture
of experts. But nudging the router moves only some tokens, whereas nudging a module that is cut off
moves nearly all tokens.
"""
STEPS = (2**-5, 2**-7, 2**-6, 2**-4, 2**-3, 2**-9, 2**-11, 2**-13)
"""The relative step sizes for the finite difference. They are tried in this order, mid-sized first.

A small step suffers from rounding. A large step suffers from curvature, and may route a token to
other experts. So the check passes as soon as one step agrees with the gradient.
"""
TOLERANCE = 0.2
"""How far the predicted and the measured change may differ, as a share of the larger."""
HALF_PRECISION_TOLERANCE = 0.5
"""The tolerance for 16-bit models, whose precision is too low for the small steps."""


class Arguments(NamedTuple):
    """The arguments of one call to a module."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def first_input(self) -> Tensor | None:
        """Return the first floating-point tensor, which we take to be the module's input."""
        for value in (*self.args, *self.kwargs.values()):
            if isinstance(value, Tensor) and value.is_floating_point():
                return value
        return None

    def with_first_input(self, new_input: Tensor) -> "Arguments":
        """Return a copy with `new_input` wherever the first input was."""
        old_input = self.first_input()

        def swap(value: Any) -> Any:
            return new_input if value is old_input else value

        return Arguments(
            args=tuple(swap(value) for value in self.args),
            kwargs={name: swap(value) for name, value in self.kwargs.items()},
        )


@dataclass(frozen=True)
class BlockCall:
    """A block with the arguments that the model gave it, so that it can be run again alone."""

    path: str
    """The block's name within the model, for messages."""
    block: nn.Module
    states: Tensor
    """The hidden states that the block got, [1, tokens, hidden size]."""
    arguments: Arguments

    def run(self, states: Tensor) -> Tensor:
        """Return the block's output for these hidden states, with its other arguments unchanged."""
        # The block gets a copy, in case it works in place.
        args, kwargs = self.arguments.with_first_input(states.clone())
        return block_output(self.block(*args, **kwargs))


class Changes(NamedTuple):
    """How much a weighted sum of a block's outputs changes when its input takes a small step."""

    predicted: float
    """The change according to the gradient."""
    measured: float
    """The change according to two forward passes."""
    rounding: float
    """How much `predicted` and `measured` may differ because of rounding alone."""


def check_gradients(architecture: Architecture, block: int, ids: list[int]) -> None:
    """Raise `UspaceError` unless each block after `block` has the right gradient on the text `ids`.

    `block` is the index of the read-out block, and `ids` are token ids. The model's weights must be
    frozen. Neither the model nor torch's random state is changed.
    """
    generator = torch.Generator().manual_seed(0)
    try:
        with torch.no_grad(), no_cudnn_attention():
            for call in _record_block_calls(architecture, block, ids):
                fault = _find_cut_off_module(call, generator) or _find_wrong_slope(call, generator)
                if fault:
                    raise UspaceError(
                        f"The lens cannot be fitted on this model: {fault}, so the basis would be "
                        "wrong. The usual cause is a quantised or fused kernel that has no "
                        f"backward pass, such as gpt-oss's MXFP4 experts. {WITHOUT_A_FIT_ADVICE}"
                    )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UspaceError(OUT_OF_MEMORY_MESSAGE) from error


def _record_block_calls(architecture: Architecture, block: int, ids: list[int]) -> list[BlockCall]:
    """Run the model once, and return the calls that it made to the blocks after `block`."""
    path_by_block = {
        architecture.blocks[index]: f"{architecture.blocks_path}.{index}"
        for index in range(block + 1, len(architecture.blocks))
    }
    calls = []

    def record(module: nn.Module, states: Tensor, arguments: Arguments) -> Tensor:
        kept_states = states.clone()  # The block may change `states` in place.
        kept_arguments = arguments.with_first_input(kept_states)
        calls.append(BlockCall(path_by_block[module], module, kept_states, kept_arguments))
        return states

    with _intercept_inputs(path_by_block.keys(), record):
        input_ids = torch.tensor([ids], device=input_device(architecture.backbone))
        architecture.backbone(input_ids=input_ids, use_cache=False)
    return calls


def _find_cut_off_module(call: BlockCall, generator: torch.Generator) -> str | None:
    """Describe a module that changes the block's output but passes no gradient, if there is one."""
    # Having no gradient is a fault only if the module affects the output. A nudge tests for that.
    suspects = _modules_without_gradient(call, generator)
    if not suspects:
        return None
    usual_output = call.run(call.states)
    # Some kernels sum in another order each time. That noise must not count as a nudge's effect.
    noise = _distance_per_token(call.run(call.states), usual_output)
    added_by_block = _distance_per_token(usual_output, call.states)
    # The least change that counts as a move, for each token. The 2 is a margin that we chose.
    least_move = torch.maximum(2 * noise, LEAST_MOVE * added_by_block)

    def nudge(_module: nn.Module, module_input: Tensor, _arguments: Arguments) -> Tensor:
        # Scale each feature up or down at random, but in the same way for all tokens. Attention
        # averages over tokens, so signs that differed between tokens would cancel out.
        signs = _random_normal(module_input.shape[-1:], module_input.device, generator).sign()
        return (module_input * (1 + NUDGE * signs)).to(module_input.dtype)

    def share_moved_by_nudging(modules: list[nn.Module]) -> float:
        with _intercept_inputs(modules, nudge):
            moves = _distance_per_token(call.run(call.states), usual_output)
        return float((moves > least_move).float().mean())

    # Nudge all suspects at once. A single expert sees too few tokens to reach `MOVED_SHARE`.
    if share_moved_by_nudging(suspects) < MOVED_SHARE:
        return None
    # For the message, name the first suspect that moves any token alone, or else the whole block.
    culprit = call.block
    for module in suspects:
        if share_moved_by_nudging([module]) > 0:
            culprit = module
            break
    name_by_module = {module: name for name, module in call.block.named_modules(prefix=call.path)}
    return f"{name_by_module[culprit]} changes the model's output but passes no gradient"


def _modules_without_gradient(call: BlockCall, generator: torch.Generator) -> list[nn.Module]:
    """Return the block's modules whose input gets no gradient.

    The module whose forward call finished last comes first. For example, if a norm feeds an MLP
    that stops the gradient, then neither gets a gradient. The faulty MLP is listed before the norm.
    """
    modules = list(call.block.modules())
    finished: list[nn.Module] = []
    # These two lists run in parallel. A module that is called twice is in them twice.
    watched_modules: list[nn.Module] = []
    watched_inputs: list[Tensor] = []

    def watch_input(module: nn.Module, module_input: Tensor, _arguments: Arguments) -> Tensor:
        if not module_input.requires_grad:  # Autograd would refuse to compute its gradient.
            return module_input
        # Modules can share an input. A view of it gets only the gradient through this module.
        view = module_input.view_as(module_input)
        watched_modules.append(module)
        watched_inputs.append(view)
        return view

    def note_finished(module: nn.Module, _inputs: object, _output: object) -> None:
        finished.append(module)

    with torch.enable_grad(), _intercept_inputs(modules, watch_input), ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(note_finished))
        output = call.run(call.states.detach().requires_grad_())
    if not output.requires_grad:
        return [call.block]  # No gradient passes through the block at all.
    cotangent = _random_normal(output.shape, output.device, generator).to(output.dtype)
    gradients = backward(output, watched_inputs, cotangent, allow_unused=True)
    # A module that is called several times has a gradient if any of its calls gets one.
    without_gradient = set(watched_modules)
    for module, gradient in zip(watched_modules, gradients, strict=True):
        if gradient is not None and gradient.any():
            without_gradient.discard(module)
    last_finished_first = dict.fromkeys(reversed(finished))  # This also drops repeats.
    return [module for module in last_finished_first if module in without_gradient]


def _find_wrong_slope(call: BlockCall, generator: torch.Generator) -> str | None:
    """Describe how far the block's gradient is off, if no finite difference agrees with it."""
    precision = torch.finfo(call.states.dtype)
    tolerance = TOLERANCE if precision.bits >= 32 else HALF_PRECISION_TOLERANCE
    ratios = []
    for step in STEPS:
        if step < precision.eps:
            continue  # This dtype cannot represent so small a step.
        predicted, measured, rounding = _changes_across_step(call, step, generator)
        allowed_gap = tolerance * max(abs(predicted), abs(measured)) + rounding
        # With NaN or infinite results this is False, so the check passes. That is intended: the
        # lens fit detects such values itself, and tells the user what to do.
        is_too_far_off = abs(predicted - measured) > allowed_gap
        if not is_too_far_off:
            return None
        ratios.append(measured / predicted if predicted else torch.inf)
    # Every step disagreed. The message gives the ratio of the first only.
    return f"the output of {call.path} changes {ratios[0]:.2g} times as much as its gradient says"


def _changes_across_step(call: BlockCall, step: float, generator: torch.Generator) -> Changes:
    """Compare the block's gradient with a central finite difference.

    The number that we differentiate is `sum(cotangent * (block(x) - x))`, for a random cotangent.
    The input x is subtracted because the residual stream passes it through unchanged. That part
    would always agree, and would hide a fault in the rest.
    """
    states = call.states.detach().requires_grad_()
    with torch.enable_grad():
        output = call.run(states)
    # A few values of a hidden state are thousands of times as large as the rest, and their rounding
    # errors would dominate the sum. So the cotangent gives large values little weight.
    output_sizes = output.float().abs()
    # A value of the median size gets the weight 1/2, and one 1,000 times as large about 1/1,000.
    weights = 1 / (1 + output_sizes / output_sizes.median())
    cotangent = (weights * _random_normal(output.shape, output.device, generator)).to(output.dtype)
    (gradient,) = backward(output, [states], cotangent)
    cotangent = cotangent.float()  # These are the rounded values that the backward pass used.
    # Account for the `- x` in the formula: the gradient of `sum(cotangent * x)` is the cotangent.
    gradient = gradient.float().to(output.device) - cotangent

    # Shift each input value in the direction of its gradient. The effects of all shifts then have
    # the same sign and add up, while the outputs' rounding errors mostly cancel.
    # Each shift is proportional to its value, so that it survives rounding to the model's dtype.
    centre = states.float().to(output.device)
    shift = step * centre.abs() * gradient.sign()
    above = (centre + shift).to(states)  # This rounds to the model's dtype, on the input's device.
    below = (centre - shift).to(states)
    input_change = (above.float() - below.float()).to(output.device)
    # This is the change in `block(x) - x`.
    output_change = call.run(above).float() - call.run(below).float() - input_change

    measured_error_scale = _measured_error_scale(cotangent, output_sizes)
    predicted_error_scale = _predicted_error_scale(cotangent, input_change)
    error_scale = measured_error_scale + predicted_error_scale
    return Changes(
        predicted=float((gradient * input_change).sum()),
        measured=float((cotangent * output_change).sum()),
        rounding=float(torch.finfo(output.dtype).eps * error_scale),
    )


def _measured_error_scale(cotangent: Tensor, output_sizes: Tensor) -> Tensor:
    """Estimate the rounding error of `Changes.measured`, in units of the dtype's eps.

    Each of the 2 forward passes rounds an output value by up to eps times its size. The values'
    errors are independent, so their total is a root sum of squares.
    """
    scale: Tensor = 2 * (cotangent * output_sizes).norm()
    return scale


def _predicted_error_scale(cotangent: Tensor, input_change: Tensor) -> Tensor:
    """Estimate the rounding error of `Changes.predicted`, in units of the dtype's eps.

    `predicted` is the sum of `gradient * input_change`. The residual stream passes the cotangent
    through the backward pass, so rounding changes each gradient value by about `eps * cotangent`.
    """
    error_per_value = (cotangent * input_change).abs()
    # Assume that no errors cancel. Where the true gradient is near 0, its error decides the sign
    # of `input_change`, so that their product is always positive.
    return error_per_value.sum()


@contextmanager
def _intercept_inputs(
    modules: Iterable[nn.Module], intercept: Callable[[nn.Module, Tensor, Arguments], Tensor]
) -> Iterator[None]:
    """Temporarily replace each module's input with `intercept(module, input, arguments)`."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        arguments = Arguments(args, kwargs)
        module_input = arguments.first_input()
        if module_input is None:
            return None  # This tells torch to leave the arguments as they are.
        return arguments.with_first_input(intercept(module, module_input, arguments))

    with ExitStack() as hooks:
        for module in modules:
            # Run before the module's existing hooks, so that the check covers those hooks too.
            handle = module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            hooks.enter_context(handle)
        yield


def _distance_per_token(states: Tensor, other_states: Tensor) -> Tensor:
    """Return the Euclidean distance between two sets of states, which may be on two devices."""
    return (states.float() - other_states.float().to(states.device)).norm(dim=-1)


def _random_normal(shape: torch.Size, device: torch.device, generator: torch.Generator) -> Tensor:
    """Draw on the CPU, where the generator is, so that every device gets the same numbers."""
    return torch.randn(shape, generator=generator).to(device)
