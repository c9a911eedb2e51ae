"""Which kernels our passes may use, and which this machine lacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

import torch
from transformers import PretrainedConfig

FAST_KERNELS = {
    "linear_attention": ("fla", "causal_conv1d"),
    "mamba": ("mamba_ssm", "causal_conv1d"),
}


@contextmanager
def no_cudnn_attention() -> Iterator[None]:
    """It plans anew for each key length, and has given corrupt output (pytorch#193893)."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def has_bfloat16_kernels() -> bool:
    """Of this machine's CPU."""
    supported = getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", None)
    return bool(supported and supported())


def missing_kernels(config: PretrainedConfig) -> list[str]:
    """The packages without which transformers runs this model's recurrent layers in plain torch."""
    kinds = getattr(config.get_text_config(), "layer_types", None) or ()
    wanted = [name for kind, names in FAST_KERNELS.items() if kind in kinds for name in names]
    return [name for name in dict.fromkeys(wanted) if find_spec(name) is None]
