"""Fetch a published lens, and read one block's Jacobian from it.

A lens is published as a .npy file or as a torch file. A .npy file holds the Jacobian of one block.
A torch file holds the Jacobians of many blocks, as a dict in one of these layouts:

- `{"J": {block: matrix}}`, where each matrix is the mean Jacobian over some prompts.
- `{"jacobian_sum": {block: matrix}, "n_prompts": count}`, where each matrix is the sum over the
  prompts. If the key `n_done` is present too, it gives the number of prompts actually summed.

Both types of file are loaded in a way that cannot run pickled code from the file.
"""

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

FIT_INSTEAD_ADVICE = "Use lens=fit to fit the basis from the model itself."
_NO_JACOBIANS = "it has neither J nor jacobian_sum, by block"
MODEL_NAME_KEY = re.compile(
    r"""
    (hf_|base_)? (model(_name|_id|_name_or_path|_path)? | repo)  # model, hf_model_name, base_repo
    | hf | hf_id | pretrained
    """,
    re.VERBOSE,
)
"""Matches the keys under which a lens file may name its model. Publishers have no standard key."""
HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^/@]+/[^/@]+)(?:@(?P<revision>[^/]+))?/(?P<file>.+)")
"""Matches hf://lab/lenses@main/qwen/lens.pt, with or without the revision."""
BLOCK_IN_FILE_NAME = re.compile(r"block_?(?P<block>\d+)")
"""Matches block26 or block_26."""


def fetch_lens(location: str) -> Path:
    """Return a local file for a path, an `hf://repo@revision/file` address or a web address."""
    if "://" not in location:
        path = Path(location).expanduser()
        if not path.is_file():
            raise UspaceError(
                f"lens={location} is not auto, fit, off, a file or hf://repo@revision/file. "
                f"{FIT_INSTEAD_ADVICE}"
            )
        return path
    on_hub = HUB_ADDRESS.fullmatch(location)
    try:
        if on_hub:
            file = hf_hub_download(on_hub["repo"], on_hub["file"], revision=on_hub["revision"])
            return Path(file)
        if location.startswith(("https://", "http://")):
            return _download(location)
    except Exception as error:  # The hub's and urllib's errors have no other common base class.
        raise UspaceError(
            f"Cannot download the lens {location}: {error}\n{FIT_INSTEAD_ADVICE}"
        ) from error
    # The address has an unknown scheme, such as s3://, or is an incomplete hf:// address.
    raise UspaceError(
        f"lens={location} is not of the form hf://repo@revision/file. {FIT_INSTEAD_ADVICE}"
    )


def read_jacobian(path: Path, *, model: str, block: int, width: int) -> Tensor:
    """Return one block's Jacobian as [width, width] in float32.

    Entry [i, j] is the derivative of the last block's output i with respect to `block`'s output j.

    Args:
        path: The lens's file.
        model: The model's name. If a torch file names another model, a warning is logged.
        block: The read-out block.
        width: The size of the model's hidden state.
    """
    try:
        if path.suffix == ".npy":
            jacobian = _read_npy(path, block)
        else:
            jacobian = _read_torch_file(path, block, model)
    except UspaceError:  # It subclasses ValueError, and must not be wrapped by the next clause.
        raise
    except (OSError, EOFError, ValueError, TypeError, RuntimeError, pickle.PickleError) as error:
        message_lines = str(error).splitlines()
        reason = message_lines[0] if message_lines else type(error).__name__
        raise UspaceError(
            f"{path} is not a lens of plain tensors ({reason}). {FIT_INSTEAD_ADVICE}"
        ) from error
    if jacobian.shape != (width, width):
        raise UspaceError(
            f"The lens {path} has shape {tuple(jacobian.shape)}, but this model's width is "
            f"{width}: it belongs to another model. {FIT_INSTEAD_ADVICE}"
        )
    if not jacobian.isfinite().all():
        raise UspaceError(
            f"The lens {path} has non-finite values at block {block}. {FIT_INSTEAD_ADVICE}"
        )
    return jacobian


def _download(address: str) -> Path:
    """Download a file into our cache, unless it is there already."""
    without_query, _, _ = address.partition("?")
    # Each address gets its own folder. The file keeps its name, because `read_jacobian` checks the
    # name for the suffix .npy and for a block number.
    path = cache_dir() / "lenses" / digest(address)[:16] / Path(without_query).name
    if not path.is_file():
        with urllib.request.urlopen(address, timeout=30) as response:
            write_atomically(path, response.read())
    return path


def _read_npy(path: Path, block: int) -> Tensor:
    """Read a .npy matrix. If the file's name gives a block, that block must equal `block`.

    The format has no metadata, so a file whose name gives no block is accepted unchecked.
    """
    match = BLOCK_IN_FILE_NAME.search(path.stem)
    if match and int(match["block"]) != block:
        raise UspaceError(
            f"By its name, {path} is the lens of block {match['block']}, but the read-out block is "
            f"{block}. Set block={match['block']}. Or: {FIT_INSTEAD_ADVICE}"
        )
    return torch.from_numpy(np.load(path, allow_pickle=False).astype(np.float32))


def _read_torch_file(path: Path, block: int, model: str) -> Tensor:
    """Read one block's mean Jacobian from a torch file.

    Raises:
        ValueError: If the file has neither known layout. `read_jacobian` adds the path and advice.
        UspaceError: If the file is a lens, but lacks `block`.
    """
    # The file is memory-mapped, since it holds every block and can reach several gigabytes.
    contents: Any = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    if not isinstance(contents, dict):
        raise ValueError(_NO_JACOBIANS)
    if "J" in contents:
        by_block = contents["J"]
        divisor: int | None = 1  # The matrices are means already.
    else:
        by_block = contents.get("jacobian_sum")
        # `n_prompts` is the planned number of prompts, and `n_done` is the number actually summed.
        # They differ if the publisher's fit was stopped early.
        divisor = contents.get("n_done", contents.get("n_prompts"))
    if not isinstance(by_block, dict):
        raise ValueError(_NO_JACOBIANS)
    _warn_if_for_another_model(path, _model_names(contents), model)
    # A block's number may be stored as 26 or as "26".
    matrices = {int(index): matrix for index, matrix in by_block.items()}
    if block not in matrices:
        raise UspaceError(
            f"The lens {path} has no block {block}, only {sorted(matrices)}. Set block to one of "
            f"those. Or: {FIT_INSTEAD_ADVICE}"
        )
    if not divisor:
        raise ValueError("jacobian_sum comes without a count in n_done or n_prompts")
    return torch.as_tensor(matrices[block]).float() / float(divisor)


def _warn_if_for_another_model(path: Path, named_models: list[str], model: str) -> None:
    """Warn if the lens's metadata mentions any models, and `model` is not among them.

    Only the part after the last "/" is compared, so "Qwen/Qwen3-4B" matches "/models/Qwen3-4B".
    """
    short_names = {Path(name).name.lower() for name in named_models}
    if named_models and Path(model).name.lower() not in short_names:
        message = "The lens %s was made for %s, not for %s. Unless that is the same model: %s"
        logger.warning(message, path, named_models[0], model, FIT_INSTEAD_ADVICE)


def _model_names(contents: dict) -> list[str]:
    """Return the names of models in a lens's metadata, at any depth of nesting."""
    names = []
    for key, value in contents.items():
        if isinstance(value, dict):
            names += _model_names(value)
        elif isinstance(value, str) and MODEL_NAME_KEY.fullmatch(str(key)):
            names.append(value)
    return names
