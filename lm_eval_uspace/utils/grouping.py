"""Grouping values by a key."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group_by(values: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The values under each key. Keys and values stay in the order in which they came."""
    groups: dict[K, list[T]] = {}
    for value in values:
        groups.setdefault(key(value), []).append(value)
    return groups
