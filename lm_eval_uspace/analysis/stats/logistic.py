"""A regularised logistic regression, and scores from fits that never saw the item they score."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.utils.files import digest

FOLDS = 5
# With fewer right or wrong answers than this, a fit follows single items.
FEWEST_OF_EACH = 10
MOST_KNOTS = 1000
# Of the rarer verdict. With fewer for each weight, squares would fit noise.
LABELS_A_WEIGHT = 20
Features = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Logistic:
    """The probability of being wrong, from standardised features."""

    mean: Floats
    scale: Floats
    weights: Floats
    intercept: float
    knots: Floats | None = None
    """[features, n] Rising values that were fitted on. With them, only ranks among them count."""

    @classmethod
    def fit(
        cls, features: Features, wrong: Bools, strength: float = 1, *, on_ranks: bool = True
    ) -> "Logistic":
        """`strength` is scikit-learn's 1 / C. Without both kinds of answer, it is a constant.

        On ranks, a score gives the same fit on any monotone scale. With enough labels their
        squares enter too, since the very surest answers can be loops, and wrong.
        """
        from sklearn.linear_model import LogisticRegression  # Not needed to apply a fit.

        width, knots = features.shape[1], None
        if wrong.all() or not wrong.any():
            odds = (wrong.sum() + 1) / ((~wrong).sum() + 1)
            return cls(np.zeros(width), np.ones(width), np.zeros(width), float(np.log(odds)))
        if on_ranks:
            places = np.linspace(0, len(wrong) - 1, min(len(wrong), MOST_KNOTS)).round()
            knots = np.sort(features.T)[:, places.astype(np.intp)].astype(np.float64)
            is_bent = min(wrong.sum(), (~wrong).sum()) >= LABELS_A_WEIGHT * 2 * width
            features = _normal_scores(features, knots, with_squares=is_bent)
        mean, scale = features.mean(0), features.std(0)
        scale[np.ptp(features, axis=0) == 0] = 1
        fitted = LogisticRegression(C=1 / strength, max_iter=1000)
        fitted.fit((features - mean) / scale, wrong)
        return cls(mean, scale, fitted.coef_[0], float(fitted.intercept_[0]), knots)

    def probability(self, features: Features) -> Floats:
        """NaN for a row that is not finite."""
        values = features
        if self.knots is not None:
            is_bent = len(self.weights) > len(self.knots)
            values = _normal_scores(features, self.knots, with_squares=is_bent)
        with np.errstate(invalid="ignore"):
            logits = ((values - self.mean) / self.scale * self.weights).sum(-1) + self.intercept
            return np.where(is_finite(features), np.exp(-np.logaddexp(0, -logits)), np.nan)


Fitter = Callable[[Features, Bools], Logistic]


def _normal_scores(features: Features, knots: Floats, *, with_squares: bool) -> Floats:
    """Each value's mid-rank among its feature's knots, as a quantile of the normal distribution."""
    twice_ranks = [
        own.searchsorted(values, "left") + own.searchsorted(values, "right")
        for own, values in zip(knots, features.T, strict=True)
    ]
    normal = ndtri((np.column_stack(twice_ranks) + 1) / (2 * knots.shape[1] + 2))
    return np.hstack([normal, normal**2]) if with_squares else normal


def is_finite(features: Features) -> Bools:
    return np.asarray(np.isfinite(features).all(axis=-1))


def with_log_length(columns: Sequence[Floats], length: Floats) -> Floats:
    """[n, k + 1] The features of `combined`. The logarithm is of 1 + length, which may be 0."""
    return np.column_stack([*columns, np.log1p(np.where(length >= 0, length, np.nan))])


def shares_of(names: Sequence[object], parts: int, purpose: str) -> Ints:
    """For each name a number below `parts`, which depends on nothing but it and `purpose`."""
    return np.array([int(digest([purpose, name])[:12], 16) % parts for name in names], np.int64)


def is_enough(wrong: Bools) -> bool:
    return min(wrong.sum(), (~wrong).sum()) >= FEWEST_OF_EACH


def cross_fitted(
    features: Features, wrong: Bools, labelled: Bools, ids: Sequence[str], fit: Fitter
) -> Floats | None:
    """Rows with the same id share a fold. None if a fold's fit would have too few labels."""
    folds, usable = shares_of(ids, FOLDS, "fold"), labelled & is_finite(features)
    if not all(is_enough(wrong[usable & (folds != fold)]) for fold in range(FOLDS)):
        return None
    found = np.full(len(ids), np.nan)
    for fold in range(FOLDS):
        seen = usable & (folds != fold)
        fitted = fit(features[seen], wrong[seen])
        found[folds == fold] = fitted.probability(features[folds == fold])
    return found
