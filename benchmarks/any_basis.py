"""Speed does not depend on where the basis points, so the benchmarks of generating fit none."""

from pathlib import Path

import torch
from transformers import AutoConfig

from lm_eval_uspace.model.lens.basis import Basis


def any_basis(model: str, folder: Path) -> str:
    """A file for `lens=`."""
    width = AutoConfig.from_pretrained(model).get_text_config().hidden_size
    Basis(torch.eye(width, 4), {}).save(path := folder / "basis.safetensors")
    return str(path)
