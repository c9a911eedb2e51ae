"""Fit the basis on passages of text, without ever computing the whole lens J.

Here a *passage* is one paragraph of general text, and has nothing to do with any question.

The basis is defined by the three steps below. In shapes, d is the size of a hidden state, and n is
the number of words (anchors and poles).

1. A word's *row* is its row of the LM head's weights, multiplied elementwise by the scale of the
   model's final normalisation layer. Its dot product with the normalised last hidden state is the
   word's logit. The word's *direction* at the read-out block is `row @ J`, scaled to length 1. J is
   a mean over passages.
2. For each of the four categories of doubt, the *contrast* is the mean direction of its anchors
   minus the mean direction of its poles.
3. The four contrasts are made orthonormal. The results are the *axes* of the basis.

Each product `row @ J` takes one backward pass per passage, so the n words would take n passes, and
the whole of J would take d passes. To save passes, the fit estimates the norm of each word's
`row @ J` from only the first few passages, and divides the word's row by that norm. Each contrast
is then `(a weighted sum of the rows) @ J`, so the four contrasts take only four passes per passage.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lm_eval_uspace.data.user_files import read_text
from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.lens.backward import ready_for_backward
from lm_eval_uspace.model.lens.gradient_check import check_gradients
from lm_eval_uspace.model.lens.pullback import FIRST_POSITION, Pullbacks
from lm_eval_uspace.utils.errors import UspaceError

PASSAGE_TOKENS = 128
"""The length to which a passage is cut."""
LEAST_TOKENS = FIRST_POSITION + 2
"""The minimum length of a usable passage.

J ignores a passage's first `FIRST_POSITION` tokens and its last token. In a passage of this length,
exactly one token remains.
"""
NORM_PASSAGES = 2
"""The number of passages that are used to estimate the norm of each word's `row @ J`."""
OUTLIER_FACTOR = 5
"""A passage is skipped if the norm of its gradient is more than this many times the median."""
LEAST_SINGULAR_VALUE = 1e-4
"""The contrasts are treated as linearly dependent if their matrix has a smaller singular value."""


@dataclass(frozen=True)
class BasisFit:
    """The result of a fit at one block."""

    basis: Tensor
    """The [d, 4] matrix."""
    passages: int
    """How many passages went into the basis."""
    skipped: dict[int, str]
    """Maps the number of each skipped passage, counted from 1, to the reason for skipping it."""
    halves: list[float] | None
    """For each axis, the cosine between the bases from the first and second half of the passages.

    Values near 1 show that there were enough passages. None if only one passage was used.
    """


class _Attempt(NamedTuple):
    """The result of one attempt to fit one block. The dicts are keyed by passage number."""

    contrasts: dict[int, Tensor]
    """Each passage's [4, d] contrasts. Empty if an outlier stopped the estimate of the norms."""
    outliers: dict[int, str]
    """The passages whose gradient is too large or not finite, each with the reason."""
    norm_numbers: list[int]
    """The numbers of the passages from which the words' norms were estimated."""

    @property
    def needs_retry(self) -> bool:
        """Whether an outlier went into the words' norms, which affect every passage's contrasts."""
        return any(number in self.outliers for number in self.norm_numbers)


def read_corpus(file: str | None) -> list[str]:
    """Read one passage from each line of `file`, or of the bundled corpus if `file` is None."""
    path = Path(file).expanduser() if file else Path(__file__).with_name("corpus.txt")
    return [line.strip() for line in read_text(path).split("\n") if line.strip()]


def encode_passages(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """Encode each text, prepend the BOS token if there is one, and cut to `PASSAGE_TOKENS`."""
    start = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    passages = []
    for text in texts:
        ids = start + tokenizer.encode(text, add_special_tokens=False)
        passages.append(ids[:PASSAGE_TOKENS])
    if all(len(ids) < LEAST_TOKENS for ids in passages):
        raise UspaceError(
            f"No passage of the corpus has the {LEAST_TOKENS} tokens that a fit needs. "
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
    """Fit the basis at each of several blocks, with the same result as if each were fitted alone.

    Args:
        pullbacks: The object that computes `row @ J` on the model.
        blocks: The read-out blocks.
        rows: [n, d] Each word's row, as defined in the module docstring.
        weights: The [4, n] matrix that turns the words' directions into the four contrasts.
        passages: The token ids of each passage.
    """
    numbered = dict(enumerate(passages, start=1))
    too_short = {number: "too short" for number, ids in numbered.items() if len(ids) < LEAST_TOKENS}
    skipped = {block: dict(too_short) for block in blocks}
    fits: dict[int, BasisFit] = {}
    # This freezes the weights of `backbone`, which is the model without its head.
    with ready_for_backward(pullbacks.architecture.backbone):
        # Verify the gradients of every block after the lowest read-out block. This needs one
        # usable passage, and `encode_passages` ensures that at least the longest is usable.
        longest_passage = max(passages, key=len)
        check_gradients(pullbacks.architecture, min(blocks), longest_passage)
        # If an outlier spoilt a block's word norms, the block is tried again without its outliers.
        unfitted = list(blocks)
        while unfitted:
            # Blocks that skip the same passages are fitted together, with shared backward passes.
            to_skip = skipped[unfitted[0]]
            group = [block for block in unfitted if skipped[block] == to_skip]
            usable = {number: ids for number, ids in numbered.items() if number not in to_skip}
            for block, attempt in _attempt_fit(pullbacks, group, rows, weights, usable).items():
                skipped[block].update(attempt.outliers)
                _check_enough_remain(
                    n_remaining=len(usable) - len(attempt.outliers),
                    n_outliers=len(skipped[block]) - len(too_short),  # From all attempts so far.
                )
                if not attempt.needs_retry:
                    fits[block] = _average_passages(attempt, skipped[block])
            unfitted = [block for block in blocks if block not in fits]
    return fits


def _attempt_fit(
    pullbacks: Pullbacks,
    blocks: list[int],
    rows: Tensor,
    weights: Tensor,
    passages: dict[int, list[int]],
) -> dict[int, _Attempt]:
    """Compute the contrasts on each of the numbered passages at each block, and find outliers."""
    norm_numbers = list(passages)[:NORM_PASSAGES]
    norm_passages = [passages[number] for number in norm_numbers]
    # The `pull_*` methods compute `row @ J` on each passage. Their last argument is the label of a
    # progress bar.
    words_by_block = pullbacks.pull_same_rows(rows, blocks, norm_passages, "Lens, word norms")
    attempts = {}
    contrast_rows = {}
    for block, word_gradients in zip(blocks, words_by_block, strict=True):
        # `word_gradients` is [passages, n, d], and holds `row @ J` for each word. This check finds
        # only non-finite gradients, since two passages are too few for a large one to stand out.
        # Large gradients are found below, among the contrasts of all passages.
        outliers = _find_outliers(dict(zip(norm_numbers, word_gradients, strict=True)))
        if outliers:
            attempts[block] = _Attempt(contrasts={}, outliers=outliers, norm_numbers=norm_numbers)
            continue
        word_norms = word_gradients.mean(0).norm(dim=-1)  # [n]
        scaled_rows = rows.double() / word_norms[:, None]
        # [4, d] Each of these rows, times J, is one contrast. A contrast's length does not affect
        # the basis, so the rows can be normalised.
        contrast_rows[block] = normalise_rows(weights @ scaled_rows)
    if not contrast_rows:  # Every block had an outlier among `norm_passages`.
        return attempts
    contrasts_by_block = pullbacks.pull_rows_per_block(
        contrast_rows, list(passages.values()), "Lens, contrasts"
    )
    for block, block_contrasts in zip(contrast_rows, contrasts_by_block, strict=True):
        contrasts = dict(zip(passages, block_contrasts, strict=True))
        attempts[block] = _Attempt(contrasts, _find_outliers(contrasts), norm_numbers)
    return attempts


def _find_outliers(gradients: dict[int, Tensor]) -> dict[int, str]:
    """Return the reason to skip each passage whose gradient would dominate the mean."""
    norms = torch.stack([gradient.norm() for gradient in gradients.values()])
    finite_norms = norms[norms.isfinite()]
    # `quantile` fails on an empty tensor. The 0 is a placeholder that the loop below never reads.
    median = finite_norms.quantile(0.5) if len(finite_norms) else 0
    outliers = {}
    for number, norm in zip(gradients, norms, strict=True):
        if not norm.isfinite():
            outliers[number] = "non-finite gradient"
        elif norm > OUTLIER_FACTOR * median:
            outliers[number] = f"gradient {norm / median:.0f} times the median"
    return outliers


def _check_enough_remain(*, n_remaining: int, n_outliers: int) -> None:
    """Raise `UspaceError` unless more passages remain than were skipped as outliers."""
    if n_remaining <= n_outliers:
        raise UspaceError(
            "Half of the passages or more give unusable gradients. If the model runs "
            "in float16, set dtype=bfloat16 or dtype=float32."
        )


def _average_passages(attempt: _Attempt, skipped: dict[int, str]) -> BasisFit:
    """Make the basis from the mean contrasts of the passages that are not outliers."""
    kept_numbers = [number for number in attempt.contrasts if number not in attempt.outliers]
    contrasts = torch.stack([attempt.contrasts[number] for number in kept_numbers])
    halves = None
    if len(contrasts) > 1:
        first_half, second_half = contrasts.chunk(2)
        halves = axis_cosines(
            orthonormal_basis(first_half.mean(0)), orthonormal_basis(second_half.mean(0))
        )
    return BasisFit(
        basis=orthonormal_basis(contrasts.mean(0)),
        passages=len(contrasts),
        skipped=dict(sorted(skipped.items())),
        halves=halves,
    )


def normalise_rows(vectors: Tensor) -> Tensor:
    """Scale each row to length 1."""
    return vectors / vectors.norm(dim=-1, keepdim=True)


def orthonormal_basis(contrasts: Tensor) -> Tensor:
    """Turn [4, d] contrasts of any length into a [d, 4] orthonormal basis in float32.

    This is Löwdin's orthogonalisation, M (MᵀM)^(-1/2), where M has the unit contrasts as columns.
    It gives the orthonormal matrix nearest to M, so each axis stays close to its own contrast.
    With the singular value decomposition M = U S Vᵀ, it equals U Vᵀ.
    """
    columns = normalise_rows(contrasts.double()).T
    if columns.isfinite().all():  # Normalising a contrast of length 0 gives NaN.
        u, singular_values, v_transposed = torch.linalg.svd(columns, full_matrices=False)
        if singular_values.min() > LEAST_SINGULAR_VALUE:
            return (u @ v_transposed).float().contiguous()
    raise UspaceError(
        "The four contrasts do not span four dimensions. Give each category its own words in "
        "terms=FILE; if the lens is a published one, try lens=fit."
    )


def axis_cosines(first: Tensor, second: Tensor) -> list[float]:
    """Return the cosine between two [d, 4] bases, axis by axis."""
    return (first * second).sum(0).tolist()
