"""One block's Jacobian from a published lens, read without running any code in the file."""

import logging
import pickle
import re
import urllib.request
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import cache_dir, digest, write_atomically

logger = logging.getLogger(__name__)

FIX = "Use lens=fit to fit the basis from the model itself."
MODEL_KEY = re.compile(
    r"(hf_|base_)?(model(_name|_id|_name_or_path|_path)?|repo)|hf|hf_id|pretrained"
)
HUB_LENS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")


def fetch_lens(source: str) -> Path:
    """A local file for a path, `hf://repo@revision/file` or a web address."""
    if "://" not in source:
        if not (path := Path(source).expanduser()).is_file():
            raise UspaceError(
                f"lens={source} is not auto, fit, off, a file or hf://repo@revision/file. {FIX}"
            )
        return path
    try:
        if match := HUB_LENS.fullmatch(source):
            return Path(hf_hub_download(match["repo"], match["file"], revision=match["revision"]))
        if source.startswith(("https://", "http://")):
            return _download(source)
    except Exception as error:  # The hub's and urllib's errors share no narrower base.
        raise UspaceError(f"Cannot download the lens {source}: {error}\n{FIX}") from error
    raise UspaceError(f"lens={source} is not of the form hf://repo@revision/file. {FIX}")


def read_jacobian(path: Path, *, model: str, block: int, width: int) -> Tensor:
    """[d, d] in float32. Rows are output dimensions."""
    try:
        matrix = (
            _from_npy(path, block) if path.suffix == ".npy" else _from_torch(path, block, model)
        )
    except UspaceError:
        raise
    except (OSError, EOFError, ValueError, TypeError, RuntimeError, pickle.PickleError) as error:
        reason = str(error).splitlines()[0] if str(error) else type(error).__name__
        raise UspaceError(f"{path} is not a lens of plain tensors ({reason}). {FIX}") from error
    if matrix.shape != (width, width):
        raise UspaceError(
            f"The lens {path} has shape {tuple(matrix.shape)}, but this model's width is {width}: "
            f"it belongs to another model. {FIX}"
        )
    if not matrix.isfinite().all():
        raise UspaceError(f"The lens {path} has non-finite values at block {block}. {FIX}")
    return matrix


def _download(address: str) -> Path:
    path = cache_dir() / "lenses" / digest(address)[:16] / Path(address.partition("?")[0]).name
    if not path.is_file():
        with urllib.request.urlopen(address, timeout=30) as response:
            write_atomically(path, response.read())
    return path


def _from_npy(path: Path, block: int) -> Tensor:
    named = re.search(r"block_?(\d+)", path.stem)
    if named and int(named[1]) != block:
        raise UspaceError(
            f"By its name, {path} is the lens of block {named[1]}, but the read-out block is "
            f"{block}. Set block={named[1]}. Or: {FIX}"
        )
    return torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32))


def _from_torch(path: Path, block: int, model: str) -> Tensor:
    # Mapped, since a file holds every block and reaches several gigabytes.
    saved: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    key = next((k for k in ("J", "jacobian_sum") if isinstance(saved, dict) and k in saved), None)
    if key is None or not isinstance(saved[key], dict):
        raise ValueError("it has neither J nor jacobian_sum, by block")
    names = _model_names(saved)
    if names and Path(model).name.lower() not in {Path(name).name.lower() for name in names}:
        message = "The lens %s was made for %s, not for %s. Unless that is the same model: %s"
        logger.warning(message, path, names[0], model, FIX)
    matrices = {int(index): matrix for index, matrix in saved[key].items()}
    if block not in matrices:
        raise UspaceError(
            f"The lens {path} has no block {block}, only {sorted(matrices)}. Set block to one of "
            f"those. Or: {FIX}"
        )
    count = 1 if key == "J" else saved.get("n_done", saved.get("n_prompts"))
    if not count:
        raise ValueError("jacobian_sum comes without a count in n_done or n_prompts")
    return torch.as_tensor(matrices[block]).float() / float(count)


def _model_names(saved: dict) -> list[str]:
    """Publishers have no common key for it, and some nest it among other metadata."""
    names = []
    for key, value in saved.items():
        if isinstance(value, dict):
            names += _model_names(value)
        elif isinstance(value, str) and MODEL_KEY.fullmatch(str(key)):
            names.append(value)
    return names
