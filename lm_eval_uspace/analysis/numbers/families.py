"""Choose which scores a report compares: those that `--compare` names, or the default pairs.

This module only chooses the pairs of scores. `comparisons.py` computes their differences.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.analysis.stats.arrays import METRICS
from lm_eval_uspace.utils.errors import UspaceError


@dataclass(frozen=True)
class ScorePair:
    """Two scores to compare, by the first score's `metric` minus the second score's."""

    first: str
    second: str
    metric: str

    @property
    def names(self) -> tuple[str, str]:
        return self.first, self.second


@dataclass(frozen=True)
class ComparisonFamily:
    """A *family*: a group of comparisons that share one Bonferroni correction."""

    name: str
    pairs: Sequence[ScorePair]
    about: str
    """A sentence on why these pairs are compared."""
    n_corrected_for: int = 0
    """The number of comparisons in the Bonferroni correction. The default, 0, means `len(pairs)`.

    Set it if more pairs were tried: a single pair that was picked as the best of 10 needs 10.
    """


# The paper's code tests no pair of scores for significance. We took these pairs from a public
# replication of the paper (see docs/guides/replication.md). `msp` is maximum sequence probability,
# `mean_nll` is mean negative log-likelihood, and `auroc_lc` is AUROC under length control.
DEFAULT_PAIRS = (
    ScorePair("ulens", "length", "auroc"),
    ScorePair("ulens", "msp", "auroc"),
    ScorePair("ulens", "mean_nll", "auroc_lc"),
)
# U-Lens is A-cone times `think_entropy`, which is the mean entropy of the thinking.
_LENS_PAIRS = (
    ScorePair("ulens", "think_entropy", "auroc"),
    ScorePair("ulens", "think_entropy", "auroc_lc"),
)


def main_family(asked: Sequence[str], scores: list[str], fitted: list[str]) -> ComparisonFamily:
    """Return the comparisons that `--compare` asks for, or else `DEFAULT_PAIRS`.

    If a score in `DEFAULT_PAIRS` is not available, each score is compared with length instead.

    Args:
        asked: The values of `--compare`, such as "ulens:msp". Empty if the flag was not given.
        scores: The names of all available scores.
        fitted: The names of the fitted scores, which are left out of the comparisons with length.
    """
    if asked:
        pairs = list(dict.fromkeys(_parse_pair(text, scores) for text in asked))
        about = "These are the comparisons that --compare asks for."
        return ComparisonFamily("chosen", pairs, about)
    if all(pair.first in scores and pair.second in scores for pair in DEFAULT_PAIRS):
        about = "These three comparisons are our default, and not the paper's."
        return ComparisonFamily("default", DEFAULT_PAIRS, about)
    return ComparisonFamily(
        "against_length",
        [ScorePair(name, "length", "auroc") for name in scores if name not in ("length", *fitted)],
        "The three default comparisons need U-Lens, MSP and Mean NLL, so each score is compared "
        "with length instead. --compare chooses others.",
    )


def lens_family(scores: list[str]) -> ComparisonFamily:
    """Return the comparisons of U-Lens with `think_entropy`. Empty unless `scores` has both.

    They show what the factor A-cone adds. It is the only part of U-Lens that depends on the lens.
    """
    return ComparisonFamily(
        "lens",
        _LENS_PAIRS if {"ulens", "think_entropy"} <= set(scores) else (),
        "U-Lens is A-cone times Thinking entropy, so this difference is what the lens contributes.",
    )


def _parse_pair(text: str, scores: list[str]) -> ScorePair:
    """Read one value of `--compare`, such as `ulens:msp:auroc_lc`."""
    parts = [part.strip() for part in text.split(":")]
    if len(parts) not in (2, 3) or parts[0].lower() == parts[1].lower():
        raise UspaceError(
            f"Cannot read --compare {text}. Write two different scores and optionally a metric, "
            "as in ulens:msp or ulens:msp:auroc_lc."
        )
    return ScorePair(
        first=resolve_name(parts[0], scores, "score"),
        second=resolve_name(parts[1], scores, "score"),
        metric=resolve_name(parts[2], METRICS, "metric") if len(parts) == 3 else "auroc",
    )


def resolve_name(typed: str, names: Sequence[str], kind: str, flag: str = "--compare") -> str:
    """Return the entry of `names` that matches `typed`, ignoring case if none matches exactly.

    `kind` ("score" or "metric") and `flag` appear in the error that is raised for an unknown name.
    """
    if typed in names:
        return typed
    for name in names:
        if name.lower() == typed.lower():
            return name
    raise UspaceError(f"{flag} names the {kind} {typed!r}. Choose from {', '.join(names)}.")
