"""Control which compute kernels a model uses, and report those that this machine lacks.

A kernel is a compiled implementation of one operation, such as attention. *Hub kernels* are
those that transformers downloads from the Hugging Face hub. We block them by default, because their
code can change at any time, they alter the model's outputs, and they cannot be fetched offline.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NoReturn
from unittest import mock

import torch
from transformers import PretrainedConfig
from transformers.integrations import hub_kernels

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

FAST_KERNELS = {
    "linear_attention": ("fla", "causal_conv1d"),
    "mamba": ("mamba_ssm", "causal_conv1d"),
}
"""The packages that make each type of recurrent layer fast, by the type's name in a config.

`fla` is the name under which flash-linear-attention is imported.
"""
DEQUANTISED_FORMATS = ("mxfp4", "fp8", "metal")
"""Quantised formats that need hub kernels, unless transformers expands them to plain weights."""


@contextmanager
def no_hub_kernels(model_name: str, remedy: str) -> Iterator[None]:
    """Make transformers' attempts to download a kernel fail while a model is built or loaded.

    Neither `use_kernels=False` nor USE_HUB_KERNELS=NO stops every download. transformers still
    fetches kernels for RWKV models, for some quantised formats, and as a substitute for a missing
    flash-attn package. When a download fails, transformers uses a plain torch implementation of
    the operation if it has one.

    Raises:
        UspaceError: If the model cannot do without such a kernel. The message ends with `remedy`.
    """
    requested = []

    def refuse_download(kernel_name: str, *_args: object, **_options: object) -> NoReturn:
        requested.append(kernel_name)
        # transformers takes FileNotFoundError to mean that the kernel is not available here.
        raise FileNotFoundError(f"{kernel_name} is not downloaded, since hub kernels are off.")

    try:
        # Every such download calls `get_kernel_hub`. That name is absent unless the package
        # `kernels` is installed, which is why we pass `create=True`.
        with mock.patch.object(hub_kernels, "get_kernel_hub", refuse_download, create=True):
            yield
    except UspaceError:  # A subclass of ValueError, which the next clause must not catch.
        raise
    except (FileNotFoundError, ImportError, ValueError) as error:
        if not requested:  # No download was refused, so the error has another cause.
            raise
        # We name the last kernel, since transformers got past any earlier refusals.
        raise UspaceError(
            f"{model_name} needs the kernel {requested[-1]} from the hub, and hub kernels are off "
            f"({error}). {remedy}"
        ) from error


def dequantise_on_loading(config: PretrainedConfig) -> None:
    """Change `config` so that weights whose format needs hub kernels are expanded as they load.

    `no_hub_kernels` is no longer active once the model is loaded. Weights that stay quantised could
    therefore still fetch their kernel, in the first forward pass.

    Raises:
        UspaceError: For NVFP4, which needs such a kernel and cannot be expanded.
    """
    quantisation: Json = getattr(config, "quantization_config", None) or {}
    if quantisation.get("quant_method") == "nvfp4":
        raise UspaceError(
            f"The NVFP4 weights of {config.name_or_path} run only on hub kernels, which are off. "
            "Choose another checkpoint. If this is the model being evaluated, you can instead "
            "pass use_kernels=True."
        )
    if quantisation.get("quant_method") in DEQUANTISED_FORMATS:
        logger.info(
            "The %s weights are dequantised, which takes more memory, since hub kernels are off.",
            quantisation["quant_method"],
        )
        config.quantization_config = quantisation | {"dequantize": True}


@contextmanager
def no_cudnn_attention() -> Iterator[None]:
    """Turn off cuDNN's attention kernel within the `with` statement.

    That kernel repeats a slow set-up whenever the sequence length changes, and the length changes
    at every decoding step. The kernel has also given corrupt output (pytorch#193893).
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def has_bfloat16_kernels() -> bool:
    """Return whether torch has fast bfloat16 kernels for this machine's CPU."""
    # mkldnn is torch's library of CPU kernels. Some builds of torch lack this private function.
    is_supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)
    return is_supported is not None and bool(is_supported())


def missing_kernels(config: PretrainedConfig) -> list[str]:
    """Return the packages that would speed up this model's recurrent layers, but are not installed.

    Without them, transformers runs those layers in plain torch.
    """
    # `layer_types` names the type of each block. Many configs do not have it.
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    missing = []
    for layer_type, packages in FAST_KERNELS.items():
        if layer_type not in layer_types:
            continue
        for package in packages:
            if package not in missing and find_spec(package) is None:
                missing.append(package)
    return missing
