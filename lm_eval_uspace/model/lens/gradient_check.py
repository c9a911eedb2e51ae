"""Check a model's backward pass against its forward pass, before a fit relies on it.

A kernel that runs outside autograd, as gpt-oss's MXFP4 experts do, raises no error. The gradient
goes round it by the residual stream, and the fit gives a basis that is stable but wrong. So each
block after the read-out is run alone, and must pass two checks:

- No module is cut off: if its input gets no gradient, the block's output does not depend on that
  input. This sets zero against not zero, so it finds one small sublayer in half precision too.
- The gradient has the right size: a finite difference gives the slope that it predicts.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lm_eval_uspace.model.architecture import Architecture, block_output, input_device
from lm_eval_uspace.model.kernels import no_cudnn_attention
from lm_eval_uspace.model.lens.pullback import OUT_OF_MEMORY, WITHOUT_A_FIT, backward
from lm_eval_uspace.model.memory import is_out_of_memory
from lm_eval_uspace.utils.errors import UspaceError

# The relative change to an input that gets no gradient. bfloat16 resolves 1/256.
NUDGE = 1 / 32
# A token has moved if its output changed by this share of what the block adds to it.
LEAST_MOVE = NUDGE / 64
# A discrete choice, such as that of experts, has no gradient either. But a nudge changes it for
# some tokens only, where a layer that is cut off moves nearly all.
MOVED_SHARE = 0.9
# Steps of the finite difference, relative to each value of a state. Rounding spoils the small
# ones, and curvature and changed routing the large ones, so it is enough that one agrees.
STEPS = (2**-5, 2**-7, 2**-6, 2**-4, 2**-3, 2**-9, 2**-11, 2**-13)
# How far the two slopes may differ, as a share of the larger. Half precision has no small steps.
TOLERANCE, HALF_PRECISION_TOLERANCE = 0.2, 0.5
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class BlockCall:
    """A block with the arguments that the model gave it, to be run again on other states."""

    path: str
    block: nn.Module
    arguments: Arguments

    @property
    def states(self) -> Tensor:
        return _first_input(self.arguments)

    def run(self, states: Tensor) -> Tensor:
        # A copy, in case the block works in place.
        args, kwargs = _with_first_input(self.arguments, states.clone())
        return block_output(self.block(*args, **kwargs))


def check_gradients(architecture: Architecture, block: int, ids: list[int]) -> None:
    """Raise unless each block after `block` has the right gradient on `ids`.

    The model must be `ready_for_backward`. Neither it nor torch's random state is changed.
    """
    random = torch.Generator().manual_seed(0)
    try:
        with torch.no_grad(), no_cudnn_attention():
            for call in _block_calls(architecture, block, ids):
                if fault := _cut_off_module(call, random) or _wrong_slope(call, random):
                    raise UspaceError(
                        f"The lens cannot be fitted on this model: {fault}, so the basis would be "
                        "wrong. The usual cause is a quantised or fused kernel that has no "
                        f"backward pass, such as gpt-oss's MXFP4 experts. {WITHOUT_A_FIT}"
                    )
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise UspaceError(OUT_OF_MEMORY) from error


def _block_calls(architecture: Architecture, block: int, ids: list[int]) -> list[BlockCall]:
    """The calls of the blocks after `block`, from one forward pass."""
    paths = {
        architecture.blocks[index]: f"{architecture.blocks_path}.{index}"
        for index in range(block + 1, len(architecture.blocks))
    }
    calls = []

    def record(module: nn.Module, states: Tensor, arguments: Arguments) -> Tensor:
        calls.append(BlockCall(paths[module], module, _with_first_input(arguments, states.clone())))
        return states

    with _changing_inputs(paths, record):
        inputs = torch.tensor([ids], device=input_device(architecture.stack))
        architecture.stack(input_ids=inputs, use_cache=False)
    return calls


def _cut_off_module(call: BlockCall, random: torch.Generator) -> str | None:
    """Says which module changes the block's output although its input gets no gradient."""
    suspects = _without_gradient(call, random)
    if not suspects:
        return None
    plain = call.run(call.states)
    # Some kernels sum in another order each time, which is no effect of a nudge.
    noise = _distance(call.run(call.states), plain)
    least = torch.maximum(2 * noise, LEAST_MOVE * _distance(plain, call.states))

    def nudge(_module: nn.Module, given: Tensor, _arguments: Arguments) -> Tensor:
        # The same for all tokens, or attention would average it away.
        signs = _normal(given.shape[-1:], given.device, random).sign()
        return (given * (1 + NUDGE * signs)).to(given.dtype)

    def moved_share(modules: list[nn.Module]) -> float:
        with _changing_inputs(modules, nudge):
            return float((_distance(call.run(call.states), plain) > least).float().mean())

    # All at once, since each expert of a mixture sees only some of the tokens.
    if moved_share(suspects) < MOVED_SHARE:
        return None
    culprit = next((module for module in suspects if moved_share([module])), call.block)
    names = {module: name for name, module in call.block.named_modules(prefix=call.path)}
    return f"{names[culprit]} changes the model's output but passes no gradient"


def _without_gradient(call: BlockCall, random: torch.Generator) -> list[nn.Module]:
    """The block's modules whose input gets no gradient, the last to finish first.

    All that comes before a cut gets none, so in this order the module with the cut leads.
    """
    modules, finished = list(call.block.modules()), []
    taps: list[tuple[nn.Module, Tensor]] = []

    def tap(module: nn.Module, given: Tensor, _arguments: Arguments) -> Tensor:
        if not given.requires_grad:
            return given
        # A view gets only the gradient that comes through this module, even of a shared input.
        taps.append((module, given.view_as(given)))
        return taps[-1][1]

    with torch.enable_grad(), _changing_inputs(modules, tap), ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(lambda m, *_: finished.append(m)))
        output = call.run(call.states.detach().requires_grad_())
    if not output.requires_grad:
        return [call.block]
    cotangent = _normal(output.shape, output.device, random).to(output.dtype)
    tapped, views = zip(*taps, strict=True)
    gradients = zip(tapped, backward(output, [*views], cotangent, allow_unused=True), strict=True)
    reached = {module for module, gradient in gradients if gradient is not None and gradient.any()}
    cut_off = set(tapped) - reached
    return [module for module in dict.fromkeys(reversed(finished)) if module in cut_off]


def _wrong_slope(call: BlockCall, random: torch.Generator) -> str | None:
    """Says how far the gradient is off, if no finite difference agrees with it."""
    precision = torch.finfo(call.states.dtype)
    tolerance = TOLERANCE if precision.bits >= 32 else HALF_PRECISION_TOLERANCE
    ratios = []
    for step in (step for step in STEPS if step >= precision.eps):
        predicted, measured, rounding = _slopes(call, step, random)
        allowed = tolerance * max(abs(predicted), abs(measured)) + rounding
        # What is not finite passes: the fit skips such passages, and names the fix.
        if not abs(predicted - measured) > allowed:
            return None
        ratios.append(measured / predicted if predicted else torch.inf)
    return f"the output of {call.path} changes {ratios[0]:.2g} times as much as its gradient says"


def _slopes(call: BlockCall, step: float, random: torch.Generator) -> tuple[float, float, float]:
    """How a random projection of what the block adds to its input changes across a step.

    Returns the change by the gradient, that by two forward passes, and what rounding may add.
    The residual stream is left out, as it would agree whatever the rest does.
    """
    states = call.states.detach().requires_grad_()
    with torch.enable_grad():
        output = call.run(states)
    # A few values of a state are thousands of times the rest, and their rounding would dominate.
    sizes = output.float().abs()
    weights = 1 / (1 + sizes / sizes.median())
    cotangent = (weights * _normal(output.shape, output.device, random)).to(output.dtype)
    (gradient,) = backward(output, [states], cotangent)
    cotangent, start = cotangent.float(), states.float().to(output.device)
    gradient = gradient.float().to(output.device) - cotangent
    # With the gradient's signs the changes add up, while rounding and changed routing cancel.
    shift = step * start.abs() * gradient.sign()
    above, below = (start + shift).to(states), (start - shift).to(states)
    across = (above.float() - below.float()).to(output.device)
    change = call.run(above).float() - call.run(below).float() - across
    rounded = 2 * (cotangent * sizes).norm() + (cotangent * across).abs().sum()
    return (
        float((gradient * across).sum()),
        float((cotangent * change).sum()),
        float(torch.finfo(output.dtype).eps * rounded),
    )


@contextmanager
def _changing_inputs(
    modules: Iterable[nn.Module], change: Callable[[nn.Module, Tensor, Arguments], Tensor]
) -> Iterator[None]:
    """Each module gets what `change` makes of its first floating-point input."""

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if not any(map(_is_float, (*args, *kwargs.values()))):
            return None
        arguments = args, kwargs
        return _with_first_input(arguments, change(module, _first_input(arguments), arguments))

    with ExitStack() as hooks:
        for module in modules:
            # Before the module's own hooks, which are part of what is checked.
            handle = module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
            hooks.enter_context(handle)
        yield


def _first_input(arguments: Arguments) -> Tensor:
    args, kwargs = arguments
    return next(filter(_is_float, (*args, *kwargs.values())))


def _with_first_input(arguments: Arguments, new: Tensor) -> Arguments:
    (args, kwargs), old = arguments, _first_input(arguments)
    return (
        tuple(new if value is old else value for value in args),
        {name: new if value is old else value for name, value in kwargs.items()},
    )


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _distance(states: Tensor, others: Tensor) -> Tensor:
    """For each token. A block's input may lie on another device than its output."""
    return (states.float() - others.float().to(states.device)).norm(dim=-1)


def _normal(shape: torch.Size, device: torch.device, random: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=random).to(device)
