"""How many rows fit."""

import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from lm_eval_uspace.engine import cache as caches
from lm_eval_uspace.engine.network import Network

USABLE_SHARE = 0.7
BYTES_PER_LOGIT = 16
CGROUP = Path("/sys/fs/cgroup")


class CacheSize:
    """What one row costs, measured on a cache that the model has filled."""

    def __init__(self, network: Network) -> None:
        cache = network.new_cache()
        network.prefill(cache, torch.tensor([[1, 2]]), 0)
        self.sizes: dict[tuple[Any, float], int] = defaultdict(int)
        for device, size, most in caches.row_bytes(cache):
            self.sizes[device, most] += size
        self.sizes[network.device, 1] += BYTES_PER_LOGIT * network.anatomy.vocab_size

    def row_bytes(self, tokens: int) -> dict[Any, float]:
        total: dict[Any, float] = defaultdict(float)
        for (device, most), size in self.sizes.items():
            total[device] += size * min(most, tokens + caches.HEADROOM)
        return total


def rows_that_fit(size: CacheSize) -> Callable[[int], int]:
    """From a row's length to the number of such rows that the memory free now can hold."""
    free = {device: USABLE_SHARE * free_bytes(device) for device in size.row_bytes(1)}
    return lambda tokens: max(1, min(int(free[d] / n) for d, n in size.row_bytes(tokens).items()))


def free_bytes(device: torch.device) -> int:
    if device.type in ("cuda", "xpu"):
        backend = getattr(torch, device.type)
        backend.empty_cache()
        return int(backend.mem_get_info(device)[0])
    free = psutil.virtual_memory().available
    # A container is killed at its own limit, whatever the host has free.
    with suppress(OSError, ValueError):
        limit = int((CGROUP / "memory.max").read_text())
        free = min(free, limit - int((CGROUP / "memory.stat").read_text().split()[1]))
    return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def is_out_of_memory(error: BaseException) -> bool:
    said = str(error).lower()
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or (
        isinstance(error, RuntimeError) and ("out of memory" in said or "allocate memory" in said)
    )
