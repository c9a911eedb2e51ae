"""The devices' memory: how many rows fit, and sending to it."""

import gc
import os
from collections.abc import Callable
from functools import cache

import psutil
import torch

from lm_eval_uspace.model.cgroups import room_under_limits

# The rest is for activations, and for the copy of a layer's cache as it grows.
USABLE_SHARE = 0.7


def memory_share(row_bytes: Callable[[int], dict[torch.device, float]]) -> Callable[[int], float]:
    """From a row's length to the share that it takes of the memory free now, where most."""
    free = {device: max(1.0, USABLE_SHARE * free_bytes(device)) for device in row_bytes(1)}
    return cache(lambda tokens: max((n / free[d] for d, n in row_bytes(tokens).items()), default=0))


def rows_that_fit(row_bytes: Callable[[int], dict[torch.device, float]]) -> Callable[[int], int]:
    share = memory_share(row_bytes)
    return lambda tokens: max(1, int(1 / share(tokens)))


def send(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `to`, which would first wait for all the work that a GPU has been given."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def free_bytes(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.empty_cache()
        return int(backend.mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    # A container is killed at its own limit, whatever the host has free.
    free = min([free, *room_under_limits()])
    if device.type == "mps":
        # It shares the host's memory, but Metal lets a process use only a part of that.
        torch.mps.empty_cache()
        free = min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    return max(0, int(free)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower()
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and ("out of memory" in said or "allocate memory" in said)
    )


def free_unused() -> None:
    gc.collect()
    for backend in (torch.cuda, torch.mps, torch.xpu):
        if backend.is_available():
            backend.empty_cache()
