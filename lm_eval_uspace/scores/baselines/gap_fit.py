"""Feature-Gaps' supervised part: arrays in, scores out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from lm_eval_uspace.store.trace import Floats32

FOLDS = 5
Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]
Labels = NDArray[np.bool_]


@dataclass(frozen=True)
class Split:
    train: Indices
    """Among the labelled items."""
    test: Indices
    """Among the items to score."""


def assign_folds(labels: Sequence[bool | None], draws: Sequence[int]) -> Indices:
    """Deal the items out label by label, in the order of their own random draws.

    Folds with unequal shares of wrong answers would get unequal intercepts, and that alone
    pulls the pooled AUROC below chance.
    """
    order = sorted(range(len(labels)), key=lambda index: (str(labels[index]), draws[index]))
    return np.argsort(order) % FOLDS


def first_component(rows: Floats32) -> Doubles:
    """The first principal component of the centred rows. Zero if they are all the same."""
    centred = rows - rows.mean(0, dtype=np.float64)
    wide = len(centred) < centred.shape[1]
    gram = centred @ centred.T if wide else centred.T @ centred
    values, vectors = eigh(gram, subset_by_index=[len(gram) - 1] * 2)
    if values[0] <= 0:
        return np.zeros(centred.shape[1])
    vector = centred.T @ vectors[:, 0] if wide else vectors[:, 0]
    return vector / np.linalg.norm(vector)


def fit_and_score(
    layers: Iterable[tuple[Floats32, Floats32]], wrong: Labels, splits: Sequence[Split]
) -> list[Doubles]:
    """For each split, its test items' log-odds of being wrong.

    A layer is the labelled items' [n, 4, d] (the ordinary state, then three differences) and the
    [m, 1, d] of the items to score.
    """
    features: list[list[tuple[Doubles, Doubles]]] = [[] for _ in splits]
    for labelled, scored in layers:
        for split, own in zip(splits, features, strict=True):
            train = labelled[split.train]
            pairs = range(1, train.shape[1])
            directions = np.stack([first_component(train[:, pair]) for pair in pairs], axis=1)
            own.append((train[:, 0] @ directions, scored[split.test, 0] @ directions))
    scores = []
    for split, own in zip(splits, features, strict=True):
        known, unknown = (np.stack(part, axis=1) for part in zip(*own, strict=True))
        scores.append(_regress(known, wrong[split.train], unknown))
    return scores


def _regress(train: Doubles, wrong: Labels, test: Doubles) -> Doubles:
    """Features are [items, layers, pairs]. Each pair takes its layer furthest from chance."""
    # Imported here, since every report imports this module for the score's definition.
    from scipy.stats import rankdata
    from sklearn.linear_model import LogisticRegression

    # Mean ranks rise with the AUROC. Its sign is left to the regression's coefficient.
    lead = rankdata(train, axis=0)[wrong].mean(0) - (len(train) + 1) / 2
    best, pairs = np.abs(lead).argmax(0), np.arange(train.shape[2])
    train, test = train[:, best, pairs], test[:, best, pairs]
    # The intercept is not penalised, so centring changes only how well the solver converges.
    centre = train.mean(0)
    regression = LogisticRegression(C=1.0, tol=1e-8, max_iter=10_000).fit(train - centre, wrong)
    return np.asarray(regression.decision_function(test - centre))
