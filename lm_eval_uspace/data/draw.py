"""Random choices that come out the same on every machine.

There are three: which items are drawn from a benchmark, the order in which a task serves them,
and the seed from which each answer is sampled.

An answer's seed is derived in two steps. If a task is answered several times, `sample_seed` gives
each repetition a separate seed, and thus a separate cell. `random_stream_seed` then combines the
cell's seed with the task and the item.
"""

import hashlib
import random
from collections.abc import Iterable, Mapping

from lm_eval_uspace.utils.files import digest

_PAPER_SEED = 42
"""The seed with which the paper draws its items."""
_SEED_HEX_DIGITS = 15
"""Fifteen hexadecimal digits are 60 bits, which fit a signed 64-bit seed."""
_MOST_REPETITIONS = 10_000
"""The factor by which `sample_seed` multiplies a seed, leaving room for this many repetitions."""
_REPLACEMENT_FOR_SEED_ZERO = 10_000
"""An arbitrary number that users are unlikely to choose as a seed."""


def draw(stratum_of: Mapping[str, str], n: int, key: str) -> list[str]:
    """Draw a stratified random sample of ids, exactly as the paper does.

    Each stratum gets a quota in proportion to its size, by the largest remainder method: the
    quotas are rounded down, and the strata that lost most by the rounding get one more.

    Args:
        stratum_of: The stratum (such as the subject) of each id, in the order of the file.
        n: How many ids to draw. If there are no more than that, all are returned.
        key: The benchmark's name, which is part of the random seed.
    """
    total = len(stratum_of)
    if total <= n:
        return list(stratum_of)
    ids_by_stratum: dict[str, list[str]] = {}
    for item_id, stratum in stratum_of.items():
        ids_by_stratum.setdefault(stratum, []).append(item_id)

    quotas = {}
    remainders = {}
    for stratum, ids in ids_by_stratum.items():
        quotas[stratum], remainders[stratum] = divmod(n * len(ids), total)
    left_over = n - sum(quotas.values())
    # The sort is stable, so a tie goes to the stratum seen first.
    largest_remainder_first = sorted(remainders, key=lambda stratum: -remainders[stratum])
    for stratum in largest_remainder_first[:left_over]:
        quotas[stratum] += 1

    generator = random.Random(f"{_PAPER_SEED}:{key}")
    drawn = []
    for stratum in sorted(ids_by_stratum):
        drawn.extend(generator.sample(ids_by_stratum[stratum], quotas[stratum]))
    return drawn


def ids_sha256(ids: Iterable[str]) -> str:
    """Return the hash of a set of ids, computed as the paper computes it."""
    return hashlib.sha256("\n".join(sorted(ids)).encode()).hexdigest()


def shuffled(ids: Iterable[str]) -> list[str]:
    """Return the ids in a fixed pseudo-random order, by sorting them on their hashes.

    This mixes the strata, which `draw` returns one after the other.
    """
    return sorted(ids, key=shuffle_key)


def shuffle_key(item_id: str) -> bytes:
    """Return the key by which `shuffled` sorts an id.

    The key is unrelated to the item's content, so the first N items are always a random sample.
    """
    return hashlib.sha256(f"order:{item_id}".encode()).digest()


def sample_seed(seed: int, repetition: int) -> int:
    """Return the cell's seed for one repetition of a task.

    A run stores one answer for each item and seed, so each repetition needs a seed of its own.
    Repetition 0 keeps `seed`, and the others append their number as four digits: 7, 70001, 70002.
    With plain counting (7, 8, 9), a run with seed 7 would share answers with a run with seed 8.
    """
    if repetition == 0:
        return seed
    # With seed 0, repetition 7 would get the seed 7, which another run may well use. With the
    # replacement, it gets 100000007.
    leading_digits = _REPLACEMENT_FOR_SEED_ZERO if seed == 0 else seed
    return leading_digits * _MOST_REPETITIONS + repetition


def random_stream_seed(seed: int, task: str, item_id: str, sample: int | str = 0) -> int:
    """Return the seed of the random numbers from which one answer is sampled.

    The result does not depend on the batch, the process or the order of the items.

    Args:
        seed: The cell's seed.
        task: The task's name.
        item_id: The item's id.
        sample: Tells apart several generations for one item in one cell. It is 0 for the cell's own
            answer, and a text such as "sample-3" for an extra answer that a baseline needs.
    """
    # `digest` is the SHA-256 of the list as JSON.
    hex_digest = digest([seed, task, item_id, sample])
    return int(hex_digest[:_SEED_HEX_DIGITS], 16)
