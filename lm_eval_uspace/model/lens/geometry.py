"""From contrasts to the orthonormal basis."""

import torch
from torch import Tensor

from lm_eval_uspace.errors import UspaceError


def unit(vectors: Tensor) -> Tensor:
    return vectors / vectors.norm(dim=-1, keepdim=True)


def orthonormal_basis(contrasts: Tensor) -> Tensor:
    """[4, d] contrasts of any length to U = M (MᵀM)^(-1/2), [d, 4] in float32 (Löwdin)."""
    columns = unit(contrasts.double()).T
    if columns.isfinite().all():
        left, singular, right = torch.linalg.svd(columns, full_matrices=False)
        if singular.min() > 1e-4:
            return (left @ right).float().contiguous()
    raise UspaceError(
        "The four contrasts do not span four dimensions. Give each category its own words in "
        "terms=FILE; if the lens is a published one, try lens=fit."
    )


def agreement(first: Tensor, second: Tensor) -> list[float]:
    """The cosine between two bases, axis by axis."""
    return (first * second).sum(0).tolist()
