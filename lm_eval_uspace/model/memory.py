"""Measure the devices' free memory, and work out how many rows of a batch fit in it.

A *row* is one sequence in a batch. Its memory is mostly its key-value cache, which grows with its
length and may be spread over several devices. The engine sizes its batches with these functions.
"""

import gc
import os
from collections.abc import Callable
from functools import cache

import psutil
import torch

from lm_eval_uspace.model.cgroups import free_bytes_under_limits

USABLE_SHARE = 0.7
"""The share of free memory that the rows may fill.

The rest is reserved for activations, and for the temporary copy that is made when a layer's cache
grows. The value 0.7 is just a choice.
"""
RowBytes = Callable[[int], dict[torch.device, float]]
"""A function from a row's length in tokens to the bytes that the row takes on each device."""


def memory_share(row_bytes: RowBytes) -> Callable[[int], float]:
    """Return a function from a row's length to the share of the usable memory that the row takes.

    If a row is spread over several devices, the function returns the largest of its shares.
    Free memory is measured once, in this call.
    """
    devices = row_bytes(1).keys()  # A row of any length uses the same devices.
    # Even a full device gets one usable byte, to avoid a division by zero below.
    usable = {device: max(1.0, USABLE_SHARE * free_bytes(device)) for device in devices}

    @cache
    def share_of_row(tokens: int) -> float:
        shares = [size / usable[device] for device, size in row_bytes(tokens).items()]
        # If `row_bytes` lists no device, the row takes no memory. This happens when a caller
        # measures only the full-attention layers, in a model that has none.
        return max(shares, default=0)

    return share_of_row


def rows_that_fit(row_bytes: RowBytes) -> Callable[[int], int]:
    """Return a function from a row's length to the number of such rows that fit.

    The number is at least 1, so that even a row that seems too large is tried. A row must take more
    than 0 bytes, or the returned function divides by zero.
    """
    share_of_row = memory_share(row_bytes)
    return lambda tokens: max(1, int(1 / share_of_row(tokens)))


def send_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a tensor to a device, without making the host wait for a GPU.

    A plain `to` would first wait for all the work that the GPU has been given. A copy from pinned
    memory joins the GPU's queue instead.
    """
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def free_bytes(device: torch.device) -> int:
    """Return how many more bytes this process can use on a device."""
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.empty_cache()  # Otherwise torch's cached but unused memory would count as used.
        free, _total = backend.mem_get_info(device)
        return int(free)  # Each process normally has its own GPU, so it may use all of this.

    # Any other device uses the host's memory. In a container or on a cluster, a process is killed
    # when it exceeds a memory limit, even if the host has free memory. `free_bytes_under_limits`
    # lists the bytes that are left under each such limit.
    free = min([psutil.virtual_memory().available, *free_bytes_under_limits()])
    if device.type == "mps":
        # An Apple GPU shares the host's memory, but Metal lets a process use only a part of that.
        torch.mps.empty_cache()
        free = min(free, torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory())
    # `accelerate launch` sets this variable to the number of processes that it starts on one host.
    # They share the host's memory, so each gets an equal part.
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(0, int(free)) // processes


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error means that memory ran out, on any kind of device."""
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    # The allocators of the CPU and of Apple's GPUs raise a plain RuntimeError.
    message = str(error).lower()
    mentions_memory = "out of memory" in message or "allocate memory" in message
    return isinstance(error, RuntimeError) and mentions_memory


def free_unused_memory() -> None:
    """Free the tensors that are no longer referenced, and give their GPU memory back."""
    gc.collect()
    for backend in (torch.cuda, torch.mps, torch.xpu):
        if backend.is_available():
            backend.empty_cache()
