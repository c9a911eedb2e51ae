"""PEFT adapters. They are told by their classes, so that peft need not be installed."""

from typing import NoReturn

from torch import nn
from transformers import PreTrainedModel

from lm_eval_uspace.errors import UspaceError


def base_model(model: PreTrainedModel) -> PreTrainedModel:
    """The transformers model within a PEFT wrapper, or the model itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_adapted(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def check_adapter(model: PreTrainedModel, norm: nn.Module, head: nn.Module | None) -> None:
    """Refuses an adapter that the basis or the engine's cache would miss."""
    for config in getattr(model, "peft_config", {}).values():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise UspaceError(
                "This adapter adds virtual tokens or acts only after certain tokens, which is "
                "not supported. Use one that can be merged into the weights, such as LoRA."
            )
    if is_adapted(norm):
        _refuse("final norm")
    # A head that was saved whole gives its own weight. Any other gives the base model's.
    if head is not None and is_adapted(head) and type(head).__name__ != "ModulesToSaveWrapper":
        _refuse("output head")


def _refuse(part: str) -> NoReturn:
    raise UspaceError(
        f"This adapter changes the model's {part}, whose weights the basis is made from. Merge it "
        "with peft's merge_and_unload(), save the model, and pass that folder as pretrained."
    )
