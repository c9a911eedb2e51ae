"""Fit and cross-fit a regularised logistic regression that predicts whether an answer is wrong.

Gates and the report's fitted scores (`combined` and `probe`) are made with `Logistic`. The report
fits through `cross_fit`, so that no item is scored by a fit that saw its verdict.

Features have the shape [n, d], with a row for each of n answers and d features.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lm_eval_uspace.analysis.stats.arrays import Bools, Floats, Ints
from lm_eval_uspace.utils.files import digest

FOLDS = 5
"""The number of folds in cross-fitting."""
MIN_PER_CLASS = 10
"""The number of right answers, and of wrong ones, that a fit needs to avoid overfitting.

`Logistic.fit` does not enforce this minimum. A caller checks it with `has_enough_verdicts`.
"""
MAX_KNOTS = 1000
"""The maximum number of *knots* per feature: training values that are kept to rank new values."""
VERDICTS_PER_WEIGHT = 20
"""How many right answers, and how many wrong ones, a fit with squared inputs needs per weight.

Such a fit has two weights for each feature, so 3 features need 120 right and 120 wrong answers.
With fewer, the squares would fit noise, and they are left out.
"""

# `hash_buckets` uses this many hexadecimal digits of a hash, which is 48 bits.
_HASH_DIGITS = 12

Features = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Logistic:
    """A fitted logistic regression, which gives the probability that an answer is wrong.

    In a plain fit, the regression's *inputs* are the features. In a *fit on ranks*, each value is
    replaced by its *normal score*, the standard normal quantile of its rank. For example, a median
    value becomes 0. The squares of the normal scores may be further inputs. In both types of fit,
    the inputs are standardised before weighting.
    """

    mean: Floats
    """Each input's mean in the training data."""
    scale: Floats
    """Each input's standard deviation in the training data, or 1 if the input is constant."""
    weights: Floats
    """The weight of each standardised input."""
    intercept: float
    knots: Floats | None = None
    """[d, m] The m knots of each feature, in ascending order. A new value is ranked among them.

    None in a plain fit.
    """

    @classmethod
    def fit(
        cls, features: Features, wrong: Bools, strength: float = 1, *, on_ranks: bool = True
    ) -> "Logistic":
        """Fit the regression. If all answers are right, or all wrong, it predicts a constant.

        Args:
            features: [n, d] The answers' features, all finite.
            wrong: [n] Whether each answer is wrong.
            strength: The strength of the L2 penalty, which is scikit-learn's `alpha`, or 1 / C.
            on_ranks: Whether to use only the features' ranks, so that a monotone transform of a
                score does not change the fit. With enough right and wrong answers, the squared
                inputs are added automatically. Both ends of a score's range can then predict a
                wrong answer. That helps because a model that is stuck repeating itself is very
                confident but wrong.
        """
        # Imported here because applying a stored fit does not need scikit-learn.
        from sklearn.linear_model import LogisticRegression

        n_answers, n_features = features.shape
        n_wrong = wrong.sum()
        n_right = n_answers - n_wrong
        if n_wrong == 0 or n_right == 0:
            # Adding 1 to each count (Laplace smoothing) keeps the odds finite and above 0.
            odds = (n_wrong + 1) / (n_right + 1)
            return cls(
                mean=np.zeros(n_features),
                scale=np.ones(n_features),
                weights=np.zeros(n_features),
                intercept=float(np.log(odds)),
            )

        inputs = features
        knots = None
        if on_ranks:
            n_knots = min(n_answers, MAX_KNOTS)
            # The knots are the training values at evenly spaced ranks, from lowest to highest.
            knot_ranks = np.linspace(0, n_answers - 1, n_knots).round().astype(np.intp)
            sorted_values = np.sort(features.T)  # [d, n], with each feature's row sorted.
            knots = sorted_values[:, knot_ranks].astype(np.float64)
            n_weights_with_squares = 2 * n_features
            with_squares = min(n_wrong, n_right) >= VERDICTS_PER_WEIGHT * n_weights_with_squares
            inputs = _normal_scores(features, knots, with_squares=with_squares)

        mean = inputs.mean(axis=0)
        scale = inputs.std(axis=0)
        is_constant = np.ptp(inputs, axis=0) == 0
        scale[is_constant] = 1

        regression = LogisticRegression(solver="lbfgs", max_iter=1000)
        # scikit-learn 1.10 replaces `C` with its inverse, `alpha`.
        if "alpha" in regression.get_params():
            regression.set_params(alpha=strength)
        else:
            regression.set_params(C=1 / strength)
        regression.fit((inputs - mean) / scale, wrong)
        return cls(
            mean=mean,
            scale=scale,
            weights=regression.coef_[0],
            intercept=float(regression.intercept_[0]),
            knots=knots,
        )

    def probability(self, features: Features) -> Floats:
        """Return each answer's probability of being wrong, or NaN if a feature is not finite."""
        inputs = features
        if self.knots is not None:
            # A fit with squares has two weights for each feature.
            n_features = len(self.knots)
            with_squares = len(self.weights) > n_features
            inputs = _normal_scores(features, self.knots, with_squares=with_squares)
        # An infinite feature can make NumPy warn here. Its answer gets NaN in any case.
        with np.errstate(invalid="ignore"):
            standardised = (inputs - self.mean) / self.scale
            logits = (standardised * self.weights).sum(axis=-1) + self.intercept
            # This is the sigmoid 1 / (1 + exp(-logits)), in a form that cannot overflow.
            probabilities = np.exp(-np.logaddexp(0, -logits))
            return np.where(is_finite(features), probabilities, np.nan)


Fitter = Callable[[Features, Bools], Logistic]
"""A function that fits a `Logistic` to features and to whether each answer is wrong."""


def _normal_scores(features: Features, knots: Floats, *, with_squares: bool) -> Floats:
    """Replace each value by the normal quantile of its rank among its feature's knots.

    A value's rank is the number of lower knots, plus half the number of equal knots. The result
    has the shape [n, d], or [n, 2 * d] with the squares.
    """
    doubled_ranks = []
    for feature_knots, values in zip(knots, features.T, strict=True):
        n_lower = feature_knots.searchsorted(values, side="left")
        n_lower_or_equal = feature_knots.searchsorted(values, side="right")
        doubled_ranks.append(n_lower + n_lower_or_equal)  # Twice the rank is a whole number.

    # The ranks go from 0 to `n_knots`. Map each to (rank + 1/2) / (n_knots + 1), computed here with
    # numerator and denominator doubled. The result is never exactly 0 or 1, where the normal
    # quantile would be infinite.
    n_knots = knots.shape[1]
    quantile_levels = (np.column_stack(doubled_ranks) + 1) / (2 * n_knots + 2)
    normal_scores = ndtri(quantile_levels)  # `ndtri` is the standard normal's quantile function.
    if with_squares:
        return np.hstack([normal_scores, normal_scores**2])
    return normal_scores


def is_finite(features: Features) -> Bools:
    """Return, for each answer, whether all its features are finite."""
    return np.asarray(np.isfinite(features).all(axis=-1))


def with_log_length(columns: Sequence[Floats], length: Floats) -> Floats:
    """Build the features [n, k + 1] of the `combined` score: k scores and the logarithm of length.

    The logarithm is taken of 1 + length, since a length may be 0. A negative length gives NaN.
    """
    valid_length = np.where(length >= 0, length, np.nan)
    return np.column_stack([*columns, np.log1p(valid_length)])


def hash_buckets(names: Sequence[Hashable], parts: int, purpose: str) -> Ints:
    """Assign each name to one of `parts` buckets by its hash, and return the buckets' numbers.

    A name's bucket does not depend on the other names. `purpose`, such as "fold", is a salt for
    the hash, so that splits for different purposes are independent of each other.
    """
    return np.array([_hash(purpose, name) % parts for name in names], np.int64)


# Cached because a report hashes the same item ids again for every model. Without `typed=True`, the
# cache could confuse the names 1 and 1.0, which are equal in Python but have different digests.
@lru_cache(maxsize=2**16, typed=True)
def _hash(purpose: str, name: Hashable) -> int:
    return int(digest([purpose, name])[:_HASH_DIGITS], 16)


def has_enough_verdicts(wrong: Bools) -> bool:
    """Return whether there are enough right answers and enough wrong ones for a fit."""
    return min(wrong.sum(), (~wrong).sum()) >= MIN_PER_CLASS


def cross_fit(
    features: Features, wrong: Bools, has_verdict: Bools, ids: Sequence[str], fit: Fitter
) -> Floats | None:
    """Predict each answer's probability of being wrong, from a fit on the other folds.

    Args:
        features: [n, d] The answers' features.
        wrong: [n] Whether each answer is wrong.
        has_verdict: [n] Whether each answer has a verdict. An answer without one gets a probability
            too, but is not used for training.
        ids: [n] The id of each answer's item. Answers with the same id share a fold.
        fit: The function that fits one regression.

    Returns:
        [n] The probabilities, with NaN for an answer that has a feature that is not finite. None
        if the fit for some fold would have too few right or too few wrong answers.
    """
    folds = hash_buckets(ids, FOLDS, "fold")
    is_usable = has_verdict & is_finite(features)
    training_masks = [is_usable & (folds != fold) for fold in range(FOLDS)]
    if not all(has_enough_verdicts(wrong[is_training]) for is_training in training_masks):
        return None

    probabilities = np.full(len(ids), np.nan)
    for fold, is_training in enumerate(training_masks):
        regression = fit(features[is_training], wrong[is_training])
        is_held_out = folds == fold
        probabilities[is_held_out] = regression.probability(features[is_held_out])
    return probabilities
