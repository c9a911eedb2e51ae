"""What is drawn at random, alike on every machine: the paper's items, their order, and streams."""

import hashlib
import random
from collections.abc import Iterable, Mapping

from lm_eval_uspace.utils.files import digest


def draw(stratum_of: Mapping[str, str], n: int, key: str) -> list[str]:
    """`n` of the ids, which are in file order, with each stratum in proportion to its size."""
    total = len(stratum_of)
    if total <= n:
        return list(stratum_of)
    strata: dict[str, list[str]] = {}
    for id_, stratum in stratum_of.items():
        strata.setdefault(stratum, []).append(id_)
    seats = {name: n * len(ids) // total for name, ids in strata.items()}
    # The sort is stable, so a tie goes to the stratum seen first.
    by_remainder = sorted(strata, key=lambda name: -(n * len(strata[name]) % total))
    for name in by_remainder[: n - sum(seats.values())]:
        seats[name] += 1
    generator = random.Random(f"42:{key}")
    return [id_ for name in sorted(strata) for id_ in generator.sample(strata[name], seats[name])]


def ids_sha256(ids: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()


def shuffled(ids: Iterable[str]) -> list[str]:
    """An order that mixes the strata. Unlike `random.shuffle`, no Python release can change it."""
    return sorted(ids, key=place_in_order)


def place_in_order(item_id: str) -> bytes:
    """The key of `shuffled`. It says nothing of the item, so any beginning is a fair sample."""
    return hashlib.sha256(f"order:{item_id}".encode()).digest()


def stream_seed(seed: int, task: str, item_id: str, sample: int | str = 0) -> int:
    """Names a random stream. Nothing of the batch, the process or the order goes into it."""
    return int(digest([seed, task, item_id, sample])[:15], 16)
