"""Decide which devices hold a model, from the arguments `device`, `device_map` and `parallelize`.

lm-eval's `hf` model ignores `device_map` unless `parallelize=True` is also given. This module
rewrites the three arguments so that lm-eval places the model where the user asked. The arguments
are not part of a run's fingerprint.
"""

import logging

import torch
from torch import nn

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

LM_EVAL_DEFAULT_DEVICE = "cuda:0"
UNCHOSEN_DEVICES = (None, "auto", LM_EVAL_DEFAULT_DEVICE)
"""The values of `device` for which we pick the device ourselves.

"cuda:0" is among them because lm-eval passes it even if the user gave no device.
"""
SPREADING_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
"""The values of `device_map` with which transformers divides a model among the GPUs."""


def choose_device(device: str | None) -> str:
    """Return `device` after checking that it exists.

    For one of `UNCHOSEN_DEVICES`, return the first GPU, or the CPU if there is no GPU.
    """
    if device in UNCHOSEN_DEVICES:
        accelerator = _accelerator_type()
        return "cpu" if accelerator is None else f"{accelerator}:0"
    if not _device_exists(str(device)):
        raise UspaceError(f"This machine has no device {device}. Drop --device to let it choose.")
    return str(device)


def requested_device(load_args: Json) -> str | None:
    """Return the device that the user asks for, in `device` or in a `device_map` of one device.

    The result is meant for `choose_device`. It is None if neither argument names a device.
    """
    device = load_args.get("device")
    mapped = single_device(load_args.get("device_map"))
    if mapped is None:
        return device
    # `device_map=cuda:0` behaves like `device=cuda:0`. Without CUDA it is not an error, and
    # `choose_device` picks another device.
    if mapped not in UNCHOSEN_DEVICES and not _device_exists(mapped):
        raise UspaceError(
            f"device_map={mapped} names no device of this machine. Give a device, or one of "
            f"{', '.join(SPREADING_STRATEGIES)}."
        )
    if device not in UNCHOSEN_DEVICES and device != mapped:
        raise UspaceError(f"device={device} and device_map={mapped} disagree. Give only one.")
    return mapped


def single_device(device_map: str | int | Json | None) -> str | None:
    """Return the one device on which `device_map` puts the whole model, or None if there is none.

    A map can be a strategy, a device's name, a GPU's number, or a dict from modules to devices.
    """
    if isinstance(device_map, dict):
        devices = set(device_map.values())
        # "disk" marks weights that stay in files until they are needed. It is not a device.
        if len(devices) != 1 or devices == {"disk"}:
            return None
        device_map = devices.pop()
    if device_map is None or device_map in SPREADING_STRATEGIES:
        return None
    if isinstance(device_map, int):
        gpu_type = _accelerator_type() or "cuda"  # Without a GPU, the number is read as "cuda:N".
        return f"{gpu_type}:{device_map}"
    return str(device_map)


def placement_args(load_args: Json, device: str) -> Json:
    """Return the values of `device`, `device_map` and `parallelize` for lm-eval's `hf` model.

    `load_args` are the user's arguments, and `device` is the result of `choose_device`.
    """
    on_one_device = {"device": device, "device_map": None, "parallelize": False}
    device_map = load_args.get("device_map")
    asks_for_placement = device_map or load_args.get("parallelize")
    # If `device_map` names a single device, `device` was already derived from that name.
    if single_device(device_map) or not asks_for_placement:
        return on_one_device
    if isinstance(device_map, dict):
        asks_for_gpus = bool(set(device_map.values()) - {"cpu", "disk"})
    else:  # A spreading strategy, or `parallelize=True`.
        asks_for_gpus = True
    if device == "cpu" and asks_for_gpus:
        # The user chose the CPU, or there is no GPU, so the request to spread is ignored. Without a
        # GPU, lm-eval would leave all weights on disk, and read them again for every token.
        argument = f"device_map={device_map}" if device_map else "parallelize=True"
        logger.info("%s has no GPU to spread over. The model runs on the CPU.", argument)
        return on_one_device
    # `parallelize=True` makes lm-eval use `device_map`, or spread the model itself if that is None.
    return {"device": device, "device_map": device_map, "parallelize": True}


def has_spilled_to_disk(model: nn.Module, load_args: Json) -> bool:
    """Return whether weights were offloaded to disk although the user did not ask for that.

    transformers silently offloads weights if the GPUs are too small. It then reads those weights
    from disk again for every token.
    """
    is_placed_by_hand = isinstance(load_args.get("device_map"), dict)
    user_allows_disk = load_args.get("offload_folder") or is_placed_by_hand
    # transformers sets `hf_device_map` only on a model that it loaded with a `device_map`.
    return not user_allows_disk and "disk" in getattr(model, "hf_device_map", {}).values()


def _accelerator_type() -> str | None:
    """Return the type of this machine's GPUs, such as "cuda" or "mps", or None if it has none."""
    # This test comes first, because in some versions of PyTorch `current_accelerator` raises an
    # error if there is no GPU.
    if not torch.accelerator.is_available():
        return None
    accelerator = torch.accelerator.current_accelerator()
    return None if accelerator is None else accelerator.type


def _device_exists(device: str) -> bool:
    """Return whether this machine has a device such as "cpu", "cuda" or "cuda:1"."""
    if device == "cpu":
        return True
    device_type, _, index = device.partition(":")
    index = index or "0"
    if device_type != _accelerator_type() or not index.isdigit():
        return False
    return int(index) < torch.accelerator.device_count()
