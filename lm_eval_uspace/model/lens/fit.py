"""The basis without the Jacobian J.

A word's direction needs only `row @ J`: one backward pass with the row as cotangent. Once each
word's norm is known, a contrast is linear in the rows, so a passage costs four passes, not d.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_uspace.data.user_files import read_text
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.lens.geometry import agreement, orthonormal_basis, unit
from lm_eval_uspace.model.lens.gradient_check import check_gradients
from lm_eval_uspace.model.lens.pullback import FIRST_POSITION, Pullbacks, ready_for_backward

PASSAGE_TOKENS = 128
NORM_PASSAGES = 2
OUTLIER_FACTOR = 5


@dataclass(frozen=True)
class Fit:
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


def fit_basis(
    pullbacks: Pullbacks, rows: Tensor, weights: Tensor, passages: list[list[int]]
) -> Fit:
    """`rows` [n, d] are the words' unembedding rows times the gain; `weights` is [4, n]."""
    usable = {number: ids for number, ids in enumerate(passages, 1) if _long_enough(ids)}
    skipped = {n: "too short" for n in range(1, len(passages) + 1) if n not in usable}
    with ready_for_backward(pullbacks.anatomy.stack):
        check_gradients(pullbacks.anatomy, pullbacks.block, max(passages, key=len))
        while True:
            first = dict(list(usable.items())[:NORM_PASSAGES])
            by_word = _gradients(pullbacks, rows, first, "Lens, word norms")
            odd = _outliers(by_word)
            if not odd:
                norms = torch.stack(list(by_word.values())).mean(0).norm(dim=-1)
                cotangents = unit(weights @ (rows.double() / norms[:, None]))
                by_axis = _gradients(pullbacks, cotangents, usable, "Lens, contrasts")
                odd = _outliers(by_axis)
            skipped |= odd
            usable = {number: ids for number, ids in usable.items() if number not in odd}
            if len(usable) <= sum(why != "too short" for why in skipped.values()):
                raise UspaceError(
                    "Half of the passages or more give unusable gradients. If the model runs in "
                    "float16, set dtype=bfloat16 or dtype=float32."
                )
            # Norms from a passage that is itself skipped would carry it into the basis.
            if not odd.keys() & first.keys():
                break
    kept = torch.stack([by_axis[number] for number in usable])
    halves = [orthonormal_basis(half.mean(0)) for half in kept.chunk(2)]
    return Fit(
        orthonormal_basis(kept.mean(0)),
        len(kept),
        dict(sorted(skipped.items())),
        agreement(*halves) if len(halves) == 2 else None,
    )


def _long_enough(ids: list[int]) -> bool:
    return len(ids) >= FIRST_POSITION + 2


def _gradients(
    pullbacks: Pullbacks, rows: Tensor, passages: dict[int, list[int]], label: str
) -> dict[int, Tensor]:
    """`rows @ J` for each passage."""
    return dict(zip(passages, pullbacks.of(rows, [*passages.values()], label), strict=True))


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
