"""The basis without the Jacobian J.

A word's direction needs only `row @ J`: one backward pass with the row as cotangent. Once each
word's norm is known, a contrast is linear in the rows, so a passage costs four passes, not d.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_uspace.data.user_files import read_text
from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.lens.gradient_check import check_gradients
from lm_eval_uspace.model.lens.pullback import FIRST_POSITION, Pullbacks, ready_for_backward
from lm_eval_uspace.utils.errors import UspaceError

PASSAGE_TOKENS = 128
NORM_PASSAGES = 2
OUTLIER_FACTOR = 5


@dataclass(frozen=True)
class BasisFit:
    basis: Tensor
    passages: int
    """How many went into the basis."""
    skipped: dict[int, str]
    """Why, by the passage's number, counted from 1."""
    halves: list[float] | None
    """Per axis, the cosine between the bases of the first and the second half."""


def read_corpus(file: str | None) -> list[str]:
    path = Path(file).expanduser() if file else Path(__file__).with_name("corpus.txt")
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def encode_passages(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    bos = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    passages = [
        (bos + tokenizer.encode(t, add_special_tokens=False))[:PASSAGE_TOKENS] for t in texts
    ]
    if not any(map(_long_enough, passages)):
        raise UspaceError(
            f"No passage of the corpus has the {FIRST_POSITION + 2} tokens that a fit needs. "
            "Put a whole paragraph on each line."
        )
    return passages


def fit_bases(
    pullbacks: Pullbacks,
    blocks: list[int],
    rows: Tensor,
    weights: Tensor,
    passages: list[list[int]],
) -> dict[int, BasisFit]:
    """Each block's basis, just as if it were fitted alone.

    `rows` [n, d] are the words' unembedding rows times the gain; `weights` is [4, n].
    """
    short = {n: "too short" for n, ids in enumerate(passages, 1) if not _long_enough(ids)}
    skipped = {block: dict(short) for block in blocks}
    fits: dict[int, BasisFit] = {}
    with ready_for_backward(pullbacks.architecture.stack):
        check_gradients(pullbacks.architecture, min(blocks), max(passages, key=len))
        while waiting := [block for block in blocks if block not in fits]:
            # Blocks share their passes as long as they skip the same passages.
            alike = [block for block in waiting if skipped[block] == skipped[waiting[0]]]
            usable = {n: ids for n, ids in enumerate(passages, 1) if n not in skipped[alike[0]]}
            for block, (by_axis, odd) in _attempt(pullbacks, alike, rows, weights, usable).items():
                skipped[block] |= odd
                if len(usable) - len(odd) <= len(skipped[block]) - len(short):
                    raise UspaceError(
                        "Half of the passages or more give unusable gradients. If the model runs "
                        "in float16, set dtype=bfloat16 or dtype=float32."
                    )
                # Norms from a passage that is itself skipped would carry it into the basis.
                if not odd.keys() & list(usable)[:NORM_PASSAGES]:
                    kept = torch.stack([own for n, own in by_axis.items() if n not in odd])
                    fits[block] = _fit(kept, skipped[block])
    return fits


def _attempt(
    pullbacks: Pullbacks,
    blocks: list[int],
    rows: Tensor,
    weights: Tensor,
    usable: dict[int, list[int]],
) -> dict[int, tuple[dict[int, Tensor], dict[int, str]]]:
    """For each block, each passage's contrasts, and the passages to skip."""
    first = dict(list(usable.items())[:NORM_PASSAGES])
    by_word = pullbacks.shared(rows, blocks, [*first.values()], "Lens, word norms")
    found: dict[int, tuple[dict[int, Tensor], dict[int, str]]] = {}
    cotangents = {}
    for block, own in zip(blocks, by_word, strict=True):
        if odd := _outliers(dict(zip(first, own, strict=True))):
            found[block] = {}, odd
        else:
            cotangents[block] = unit(weights @ (rows.double() / own.mean(0).norm(dim=-1)[:, None]))
    pulled = (
        pullbacks.apart(cotangents, [*usable.values()], "Lens, contrasts") if cotangents else ()
    )
    for block, own in zip(cotangents, pulled, strict=True):
        by_axis = dict(zip(usable, own, strict=True))
        found[block] = by_axis, _outliers(by_axis)
    return found


def _fit(kept: Tensor, skipped: dict[int, str]) -> BasisFit:
    halves = [orthonormal_basis(half.mean(0)) for half in kept.chunk(2)]
    return BasisFit(
        orthonormal_basis(kept.mean(0)),
        len(kept),
        dict(sorted(skipped.items())),
        agreement(*halves) if len(halves) == 2 else None,
    )


def _long_enough(ids: list[int]) -> bool:
    return len(ids) >= FIRST_POSITION + 2


def _outliers(gradients: dict[int, Tensor]) -> dict[int, str]:
    """Rare passages would dominate the sum."""
    norms = torch.stack([gradient.norm() for gradient in gradients.values()])
    median = norms[norms.isfinite()].quantile(0.5) if norms.isfinite().any() else 0
    return {
        number: f"gradient {norm / median:.0f} times the median"
        if norm.isfinite()
        else "non-finite gradient"
        for number, norm in zip(gradients, norms, strict=True)
        if not norm <= OUTLIER_FACTOR * median
    }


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
