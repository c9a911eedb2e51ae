"""Find a model's blocks, final norm and head, so that other modules need not know their names.

A causal language model passes each token's hidden state through its blocks, then through a final
norm, and then through a linear head that gives the logits. U-Space is defined on these parts, and
their names differ between model families. In shapes, d is the width of a hidden state.
"""

import copy
from dataclasses import dataclass
from typing import NoReturn

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.utils.errors import UspaceError

FINAL_NORM_NAMES = (
    "norm", "ln_f", "final_layer_norm", "final_layernorm", "final_norm", "norm_f", "ln_out",
    "out_norm", "layer_norm", "embedding_norm",
)  # fmt: skip
"""The names that model families give their final norm, in order of preference."""
LOGIT_SETTINGS = (
    "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "logit_scale",
    "logits_scaling", "lm_head_multiplier",
)  # fmt: skip
"""The keys of a config that cap or scale the logits after the head."""
GAIN_TOLERANCE = 0.02
"""How far a norm's measured *gain* may be from the expected one, to allow for rounding.

The gain is the factor by which a norm multiplies each dimension after normalising.
"""
_MAX_SUGGESTED_PATHS = 8
"""How many module paths an error message suggests when none looks like the list of blocks."""


@dataclass(frozen=True)
class Architecture:
    """The parts of one model that U-Space is defined on."""

    backbone: nn.Module
    """The module that takes `input_ids` and runs the blocks: usually the text decoder."""
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Module
    blocks_path: str
    """The path of `blocks` within the model, such as "model.layers"."""
    norm_path: str
    """The path of `norm`, or "identity" if the model has no final norm."""

    @property
    def width(self) -> int:
        """The size d of a hidden state."""
        return int(self._head_weight.shape[1])

    @property
    def vocab_size(self) -> int:
        """The number of logits, which can be more than the tokenizer has tokens."""
        return int(self._head_weight.shape[0])

    @property
    def _head_weight(self) -> Tensor:
        return self.head.get_parameter("weight")

    def readout_block(self, chosen: int | None) -> int:
        """Return the read-out block's index, after checking that the model has such a block.

        Args:
            chosen: The user's `block` option. None selects the block that the paper reads, at two
                thirds of the model's depth. Of 36 blocks, that is the 24th, whose index is 23.
        """
        count = len(self.blocks)
        default_block = round(2 * count / 3) - 1
        block = default_block if chosen is None else chosen
        if not 0 <= block < count:
            raise UspaceError(f"block={block} does not exist: choose from 0 to {count - 1}.")
        return block

    def head_rows(self, tokens: list[int]) -> Tensor:
        """Return the head's rows for these tokens, as [tokens, d] in float32 on the CPU."""
        with align_module_device(self.head):  # This fetches the weight if it is offloaded.
            return self._head_weight.detach()[tokens].float().cpu()

    def gain(self, kind: str) -> Tensor:
        """Return the final norm's factor for each dimension, as [d] in float32 on the CPU.

        Args:
            kind: The user's `gain` option. "effective" gives what the norm really multiplies by,
                and "stored" gives its weight. `gain_offset` explains when the two differ.
        """
        if not _has_weight(self.norm):
            return torch.ones(self.width)
        with align_module_device(self.norm):
            weight = self.norm.get_parameter("weight").detach().float().cpu()
        if kind == "effective":
            return weight + self.gain_offset()
        return weight

    def gain_offset(self) -> int:
        """Return the constant that the final norm adds to its weight w to get its gain.

        The offset is 0 for most norms, which multiply by w. It is 1 for a norm that multiplies by
        1 + w, as Gemma's does.
        """
        if not _has_weight(self.norm):
            return 0
        gain_at_zero = _measure_gain(self.norm, self.width, weight=0.0)
        gain_at_one = _measure_gain(self.norm, self.width, weight=1.0)
        for offset in (0, 1):
            # The gain should be w + offset. The tolerance is doubled at w = 1, where the gain can
            # be 2 and so has a larger rounding error.
            fits_at_zero = abs(gain_at_zero - offset) < GAIN_TOLERANCE
            fits_at_one = abs(gain_at_one - offset - 1) < 2 * GAIN_TOLERANCE
            if fits_at_zero and fits_at_one:
                return offset
        raise UspaceError(
            f"{self.norm_path} multiplies by neither w nor 1 + w. Set final_norm_path if it is "
            "the wrong module, or gain=stored to take its weight as it is."
        )


def find_architecture(model: PreTrainedModel, options: ModelOptions) -> Architecture:
    """Find a model's parts, or take them from the paths in `options`.

    Only the model's structure is inspected, so its weights need not be loaded.

    Raises:
        UspaceError: If a part cannot be found, or if U-Space is not defined for this model.
    """
    base = base_model(model)
    decoder = base.get_decoder()
    blocks_path = options.blocks_path or _find_blocks_path(base, decoder)
    blocks = _module_at(base, blocks_path, "blocks_path")
    if not isinstance(blocks, nn.ModuleList):
        raise UspaceError(f"blocks_path={blocks_path} is a {type(blocks).__name__}, not a list.")
    norm_path = options.final_norm_path or _find_norm_path(base, blocks_path)
    if norm_path == "identity":
        norm: nn.Module = nn.Identity()
    else:
        norm = _module_at(base, norm_path, "final_norm_path")
    head = base.get_output_embeddings()
    _check_adapter(model, norm, head)
    if head is None or not _has_weight(head) or _head_has_other_width(head, base.config):
        raise UspaceError(
            f"{type(base).__name__} has no linear head on its blocks' output, so words have no "
            "direction there and U-Space is undefined. Choose another model."
        )
    # The backbone must run the blocks. If they lie outside the decoder, as they can with a user's
    # `blocks_path`, the whole model serves as the backbone.
    decoder_runs_blocks = any(module is blocks for module in decoder.modules())
    return Architecture(
        backbone=decoder if decoder_runs_blocks else base,
        blocks=blocks,
        norm=norm,
        head=head,
        blocks_path=blocks_path,
        norm_path=norm_path,
    )


def logit_settings(config: PretrainedConfig) -> dict[str, float]:
    """Return the config's settings that cap or scale the logits.

    The result is only for display, because the model's forward pass already applies the settings.
    """
    values = {name: getattr(config.get_text_config(), name, None) for name in LOGIT_SETTINGS}
    return {name: value for name, value in values.items() if value}


def cache_value_count(config: PretrainedConfig, tokens: int) -> int:
    """Estimate how many numbers the key-value cache holds for one sequence of this length."""
    config = config.get_text_config()
    total = 0
    for index, cache_layer in enumerate(DynamicCache(config=config).layers):
        if not isinstance(cache_layer, DynamicLayer):
            continue  # A recurrent layer keeps no keys and values.
        # In some models, the number or size of the attention heads differs from layer to layer.
        layers_differ = getattr(config, "is_heterogeneous", False)
        layer_config = config.per_layer_config[index] if layers_differ else config
        # Each of these settings may be absent from a config, or None.
        heads = getattr(layer_config, "num_attention_heads", None) or 1
        head_size = getattr(layer_config, "head_dim", None) or layer_config.hidden_size // heads
        key_value_heads = getattr(layer_config, "num_key_value_heads", None) or heads
        cached_tokens = tokens
        if hasattr(cache_layer, "sliding_window"):
            cached_tokens = min(tokens, cache_layer.sliding_window)
        total += 2 * key_value_heads * head_size * cached_tokens  # A key and a value for each.
    return total


def input_device(module: nn.Module) -> torch.device:
    """Return the device to which token ids must be sent: that of the module's first weight.

    Offloaded weights are skipped. They hold no data until their layer runs, and accelerate then
    moves that layer's inputs to the right device.
    """
    for parameter in module.parameters():
        # torch's meta device marks a tensor that has a shape but no data.
        if not parameter.is_meta:
            return parameter.device
    return torch.device("cpu")


def block_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the hidden states, [batch, tokens, d], from whatever a block returns."""
    states = output[0] if isinstance(output, (tuple, list)) else output
    if states.ndim != 3:  # Some models keep several hidden states ("streams") for each token.
        raise UspaceError(
            f"This model's blocks give states of shape {tuple(states.shape)}, several streams "
            "for each token. U-Space is defined for one stream only: choose another model."
        )
    return states


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformers model within a PEFT wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_adapter_layer(module: nn.Module) -> bool:
    """Return whether a module is a PEFT adapter's layer. This works without peft installed."""
    return type(module).__module__.startswith("peft.")


def _find_blocks_path(model: PreTrainedModel, decoder: nn.Module) -> str:
    """Return the path of the `ModuleList` whose length is the config's number of layers.

    An image encoder or a mixture of experts may have a list of that length too. So we prefer a
    list within the text decoder, and then the outermost one.
    """
    layer_count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = {
        path: module for path, module in model.named_modules() if isinstance(module, nn.ModuleList)
    }
    candidates = [path for path, modules in lists.items() if len(modules) == layer_count]
    decoder_modules = set(decoder.modules())
    in_decoder = [path for path in candidates if lists[path] in decoder_modules]
    if in_decoder:
        candidates = in_decoder
    least_depth = min((path.count(".") for path in candidates), default=0)
    outermost = [path for path in candidates if path.count(".") == least_depth]
    if len(outermost) != 1:
        suggestions = outermost if outermost else list(lists)[:_MAX_SUGGESTED_PATHS]
        raise UspaceError(
            f"Cannot tell where {type(model).__name__} keeps its blocks. Set blocks_path in "
            f"--model_args to one of: {', '.join(suggestions)}."
        )
    return outermost[0]


def _find_norm_path(model: PreTrainedModel, blocks_path: str) -> str:
    """Return the path of the final norm, which has the same parent module as the blocks."""
    parent_path = blocks_path.rpartition(".")[0]
    norm_names = []
    for name, module in model.get_submodule(parent_path).named_children():
        # A norm that is wrapped by an adapter has the adapter's class name. Such a norm must be
        # found too, so that `_check_adapter` can refuse it with a clear message.
        if "norm" in type(module).__name__.lower() or is_adapter_layer(module):
            norm_names.append(name)
    for name in FINAL_NORM_NAMES:
        if name in norm_names:
            return f"{parent_path}.{name}" if parent_path else name
    choices = [f"{parent_path}.{name}" for name in norm_names] + ["identity (for no norm)"]
    raise UspaceError(
        f"Cannot tell which norm follows the last block of {type(model).__name__}. Set "
        f"final_norm_path in --model_args to one of: {', '.join(choices)}."
    )


def _module_at(model: nn.Module, path: str, argument: str) -> nn.Module:
    """Return the submodule at `path`. `argument` is the option that an error should name."""
    try:
        return model.get_submodule(path)
    except AttributeError as error:
        raise UspaceError(f"{argument}={path} is not a module of this model: {error}") from error


def _has_weight(module: nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), nn.Parameter)


def _head_has_other_width(head: nn.Module, config: PretrainedConfig) -> bool:
    """Return whether the head's input is wider or narrower than the blocks' hidden state.

    This happens in models that project the last hidden state to another width before the head.
    """
    hidden_size = getattr(config.get_text_config(), "hidden_size", None)
    if hidden_size is None:
        return False  # The config gives no width to compare with.
    return bool(head.get_parameter("weight").shape[-1] != hidden_size)


def _measure_gain(norm: nn.Module, width: int, weight: float) -> float:
    """Return the factor by which a norm scales its output when all its weights equal `weight`.

    This runs the norm's own code on a copy, so the real weights are neither needed nor changed.
    """
    trial_norm = copy.copy(norm)
    # A shallow copy shares the original's dict of parameters, so give the copy a separate dict.
    trial_norm._parameters = dict(norm._parameters)
    for name, parameter in norm._parameters.items():
        if parameter is not None:
            value = weight if name == "weight" else 0.0  # Any bias is zero.
            trial_norm._parameters[name] = nn.Parameter(torch.full(parameter.shape, value))
    # The vector [1, -1, 1, -1, ...] has mean 0 and variance 1, so it is already normalised. For the
    # input `100 * signs`, any norm therefore outputs `gain * signs`. The factor 100 makes the
    # norm's epsilon negligible.
    signs = torch.ones(1, 1, width)
    signs[..., 1::2] = -1
    with torch.no_grad():
        # Calling the class's method bypasses accelerate's hooks, which would move the input.
        output = type(norm).forward(trial_norm, 100 * signs)
    return float((output * signs).mean())


def _check_adapter(model: PreTrainedModel, norm: nn.Module, head: nn.Module | None) -> None:
    """Raise an error for a PEFT adapter that the engine or the basis cannot take into account."""
    for config in getattr(model, "peft_config", {}).values():
        # Prompt learning puts trained vectors before the prompt. An activated LoRA (aLoRA) acts
        # only after its invocation tokens.
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UspaceError(
                "This adapter adds virtual tokens or acts only after certain tokens, which is "
                "not supported. Use one that can be merged into the weights, such as LoRA."
            )
    # Every kind of PEFT wrapper around the norm is refused, because `_measure_gain` sets a module's
    # own parameters, and cannot reach those inside a wrapper.
    if is_adapter_layer(norm):
        _refuse_adapter("final norm")
    if head is not None and is_adapter_layer(head):
        # The basis is computed from `head.weight`, so that weight must include the fine-tuning.
        # That is true of PEFT's wrapper for a fully retrained module, but not of a LoRA layer.
        weight_is_fine_tuned = type(head).__name__ == "ModulesToSaveWrapper"
        if not weight_is_fine_tuned:
            _refuse_adapter("output head")


def _refuse_adapter(part: str) -> NoReturn:
    raise UspaceError(
        f"This adapter changes the model's {part}, whose weights the basis is made from. Merge it "
        "with peft's merge_and_unload(), save the model, and pass that folder as pretrained."
    )
