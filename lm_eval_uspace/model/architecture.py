"""All that we know of architectures: where a model keeps its blocks, final norm and head."""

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
LOGIT_SETTINGS = (
    "final_logit_softcapping", "logits_soft_cap", "output_logit_soft_cap", "logit_scale",
    "logits_scaling", "lm_head_multiplier",
)  # fmt: skip


@dataclass(frozen=True)
class Architecture:
    """The parts of a model that U-Space is defined on."""

    stack: nn.Module
    """The text model without its head: it takes `input_ids` and runs the blocks."""
    blocks: nn.ModuleList
    norm: nn.Module
    head: nn.Module
    blocks_path: str
    norm_path: str

    @property
    def width(self) -> int:
        return int(self._unembedding.shape[1])

    @property
    def vocab_size(self) -> int:
        return int(self._unembedding.shape[0])

    @property
    def _unembedding(self) -> Tensor:
        return self.head.get_parameter("weight")

    def readout_block(self, chosen: int | None) -> int:
        count = len(self.blocks)
        block = round(2 * count / 3) - 1 if chosen is None else chosen
        if not 0 <= block < count:
            raise UspaceError(f"block={block} does not exist: choose from 0 to {count - 1}.")
        return block

    def head_rows(self, tokens: list[int]) -> Tensor:
        """[n, d] in float32 on the CPU, also where the head is offloaded."""
        with align_module_device(self.head):
            return self._unembedding.detach()[tokens].float().cpu()

    def gain(self, kind: str) -> Tensor:
        """[d] What the final norm multiplies by (`effective`), or its `stored` weight."""
        if not _has_weight(self.norm):
            return torch.ones(self.width)
        with align_module_device(self.norm):
            weight = self.norm.get_parameter("weight").detach().float().cpu()
        return weight + self.gain_offset() if kind == "effective" else weight

    def gain_offset(self) -> int:
        """0 if the final norm multiplies by w, 1 if by 1 + w. Found by trying it."""
        if not _has_weight(self.norm):
            return 0
        probe = torch.tensor([1.0, -1.0]).repeat(self.width)[None, None, : self.width]
        gains = [float((_apply_norm(self.norm, w, 100 * probe) * probe).mean()) for w in (0.0, 1.0)]
        for offset in (0, 1):
            if abs(gains[0] - offset) < 0.02 and abs(gains[1] - offset - 1) < 0.04:
                return offset
        raise UspaceError(
            f"{self.norm_path} multiplies by neither w nor 1 + w. Set final_norm_path if it is "
            "the wrong module, or gain=stored to take its weight as it is."
        )


def find_architecture(model: PreTrainedModel, options: ModelOptions) -> Architecture:
    """Works on a model without weights, too."""
    whole, model = model, base_model(model)
    decoder = model.get_decoder()
    blocks_path = options.blocks_path or _find_blocks(model, decoder)
    blocks = _module_at(model, blocks_path, "blocks_path")
    if not isinstance(blocks, nn.ModuleList):
        raise UspaceError(f"blocks_path={blocks_path} is a {type(blocks).__name__}, not a list.")
    owner = blocks_path.rpartition(".")[0]
    norm_path = options.final_norm_path or _find_norm(model, owner)
    absent = norm_path == "identity"
    norm = nn.Identity() if absent else _module_at(model, norm_path, "final_norm_path")
    head = model.get_output_embeddings()
    _check_adapter(whole, norm, head)
    width = getattr(model.config.get_text_config(), "hidden_size", None)
    if head is None or not _has_weight(head) or width not in (None, head.weight.shape[-1]):
        raise UspaceError(
            f"{type(model).__name__} has no linear head on its blocks' output, so words have no "
            "direction there and U-Space is undefined. Choose another model."
        )
    inside = any(module is blocks for module in decoder.modules())
    return Architecture(decoder if inside else model, blocks, norm, head, blocks_path, norm_path)


def logit_settings(config: PretrainedConfig) -> dict[str, float]:
    """Soft-capping and scaling, to show. The model applies them itself, in its own forward."""
    values = {name: getattr(config.get_text_config(), name, None) for name in LOGIT_SETTINGS}
    return {name: value for name, value in values.items() if value}


def cached_values(config: PretrainedConfig, tokens: int) -> int:
    """About how many keys and values a row of this length keeps. Recurrent layers keep none."""
    config, total = config.get_text_config(), 0
    for index, layer in enumerate(DynamicCache(config=config).layers):
        if not isinstance(layer, DynamicLayer):
            continue
        own = (
            config.per_layer_config[index] if getattr(config, "is_heterogeneous", False) else config
        )
        heads = getattr(own, "num_attention_heads", None) or 1
        size = getattr(own, "head_dim", None) or own.hidden_size // heads
        held = min(tokens, getattr(layer, "sliding_window", tokens))
        total += 2 * (getattr(own, "num_key_value_heads", None) or heads) * size * held
    return total


def input_device(module: nn.Module) -> torch.device:
    """Where token ids go. Offloaded weights have no device, and fetch their inputs themselves."""
    return next((p.device for p in module.parameters() if not p.is_meta), torch.device("cpu"))


def block_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """[batch, tokens, d] from what a block returns."""
    states = output[0] if isinstance(output, (tuple, list)) else output
    if states.ndim != 3:
        raise UspaceError(
            f"This model's blocks give states of shape {tuple(states.shape)}, several streams "
            "for each token. U-Space is defined for one stream only: choose another model."
        )
    return states


def _find_blocks(model: PreTrainedModel, decoder: nn.Module) -> str:
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = {name: m for name, m in model.named_modules() if isinstance(m, nn.ModuleList)}
    inside = {id(module) for module in decoder.modules()}
    fitting = [name for name, m in lists.items() if len(m) == count]
    fitting = [name for name in fitting if id(lists[name]) in inside] or fitting
    depth = min((name.count(".") for name in fitting), default=0)
    found = [name for name in fitting if name.count(".") == depth]
    if len(found) != 1:
        raise UspaceError(
            f"Cannot tell where {type(model).__name__} keeps its blocks. Set blocks_path in "
            f"--model_args to one of: {', '.join(found or list(lists)[:8])}."
        )
    return found[0]


def _find_norm(model: PreTrainedModel, owner: str) -> str:
    children = model.get_submodule(owner).named_children()
    norms = [name for name, m in children if "norm" in type(m).__name__.lower() or is_adapted(m)]
    found = [name for name in FINAL_NORM_NAMES if name in norms]
    if not found:
        choices = ", ".join([*(f"{owner}.{name}" for name in norms), "identity (it has none)"])
        raise UspaceError(
            f"Cannot tell which norm follows the last block of {type(model).__name__}. Set "
            f"final_norm_path in --model_args to one of: {choices}."
        )
    return f"{owner}.{found[0]}".lstrip(".")


def _module_at(model: nn.Module, path: str, argument: str) -> nn.Module:
    try:
        return model.get_submodule(path)
    except AttributeError as error:
        raise UspaceError(f"{argument}={path} is not a module of this model: {error}") from error


def _has_weight(module: nn.Module) -> bool:
    return isinstance(getattr(module, "weight", None), nn.Parameter)


def _apply_norm(norm: nn.Module, weight: float, probe: Tensor) -> Tensor:
    """The norm's own code on a copy with other weights, past any device hooks."""
    twin = copy.copy(norm)
    twin._parameters = {
        name: old
        if old is None
        else nn.Parameter(torch.full(old.shape, weight * (name == "weight")))
        for name, old in norm._parameters.items()
    }
    with torch.no_grad():
        return type(norm).forward(twin, probe)


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model within a PEFT wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_adapted(module: nn.Module) -> bool:
    """A PEFT adapter is told by its class, so that peft need not be installed."""
    return type(module).__module__.startswith("peft.")


def _check_adapter(model: PreTrainedModel, norm: nn.Module, head: nn.Module | None) -> None:
    """Refuses an adapter that the basis or the engine's cache would miss."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UspaceError(
                "This adapter adds virtual tokens or acts only after certain tokens, which is "
                "not supported. Use one that can be merged into the weights, such as LoRA."
            )
    if is_adapted(norm):
        _refuse_adapter("final norm")
    # A head that was saved whole gives its own weight. Any other gives the base model's.
    if head is not None and is_adapted(head) and type(head).__name__ != "ModulesToSaveWrapper":
        _refuse_adapter("output head")


def _refuse_adapter(part: str) -> NoReturn:
    raise UspaceError(
        f"This adapter changes the model's {part}, whose weights the basis is made from. Merge it "
        "with peft's merge_and_unload(), save the model, and pass that folder as pretrained."
    )
