"""From U-Space coordinates to an amount of doubt and its kinds."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def _activations(coordinates: ArrayLike) -> NDArray[np.float64]:
    """softplus(2z), z being the coordinates [..., 4] at unit length. NaN for a zero vector."""
    values = np.asarray(coordinates, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        norms = np.sqrt(np.einsum("...k,...k->...", values, values))[..., None]
        return np.log1p(np.exp(2 * values / norms))


def cone_norm(coordinates: ArrayLike) -> NDArray[np.float64]:
    """‖softplus(2z)‖ over the last axis. It lies in [0.627, 2.627]."""
    return np.linalg.norm(_activations(coordinates), axis=-1)


def category_shares(coordinates: ArrayLike) -> NDArray[np.float64]:
    """softplus(2z) divided by its sum, in the order of `CATEGORIES`."""
    activations = _activations(coordinates)
    return activations / activations.sum(axis=-1, keepdims=True)
