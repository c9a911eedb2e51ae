"""The supervised fit of the Feature-Gaps baseline, on plain arrays.

`feature_gaps.py` calls `fit_and_score` with four vectors for each training item and layer. One is
the *ordinary* state: the hidden state under the original prompt. The other three are *gaps*,
one for each *pair* of contrasting instructions, such as to be honest and to lie. A gap is the
difference between the hidden states under the two instructions. The fit has three steps:

1. For each layer and pair, the first principal component of the gaps gives a direction. An item's
   feature is its ordinary state projected onto that direction.
2. For each pair, the layer whose feature best separates wrong answers from right ones is chosen.
3. A logistic regression on the three chosen features gives the score.

A *layer* is a transformer block. An item's *label* is the training target: whether its answer was
graded as wrong. In array shapes, d is the width of the hidden state.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import eigh

from lm_eval_uspace.store.trace import Floats32

N_FOLDS = 5
"""The number of cross-validation folds. Each fold is scored by a fit on all the others."""

Doubles = NDArray[np.float64]
Indices = NDArray[np.intp]
Labels = NDArray[np.bool_]


@dataclass(frozen=True)
class Split:
    """The items that one fit trains on, and those that it scores."""

    train: Indices
    """Indices into the labelled items."""
    test: Indices
    """Indices into the items to score."""


def assign_folds(labels: Sequence[bool | None], draws: Sequence[int]) -> Indices:
    """Return each item's fold, so that all folds have about the same share of each label.

    If one fold had unusually many wrong answers, the other folds would have unusually few. The
    regression that is trained on those folds would then give low scores to the fold with the most
    wrong answers. That lowers the AUROC of all folds together, so that even features without any
    information would get an AUROC below chance.

    Args:
        labels: Whether each item is wrong, or None if that is unknown.
        draws: A random number for each item, which shuffles the items with the same label.
    """
    # Sort the items by label, and assign them to the folds 0, 1, 2, ... in rotation. `str` is
    # needed because Python cannot sort None together with booleans.
    order = sorted(range(len(labels)), key=lambda index: (str(labels[index]), draws[index]))
    position_in_order = np.argsort(order)  # This inverts `order`: each item's place in it.
    return position_in_order % N_FOLDS


def first_component(rows: Floats32) -> Doubles:
    """Return the first principal component [d] of `rows` [n, d], or zeros if all rows are equal."""
    centred = rows - rows.mean(axis=0, dtype=np.float64)
    n_rows, width = centred.shape
    # With X as `centred`, the component follows from the top eigenvector of either X Xᵀ [n, n] or
    # Xᵀ X [d, d]. The smaller of these two Gram matrices is faster to decompose.
    has_few_rows = n_rows < width
    gram = centred @ centred.T if has_few_rows else centred.T @ centred
    # `eigh` sorts the eigenvalues in ascending order. Compute only the last, largest one.
    last = len(gram) - 1
    eigenvalues, eigenvectors = eigh(gram, subset_by_index=[last, last])
    if eigenvalues[0] <= 0:  # All rows are equal.
        return np.zeros(width)
    component = eigenvectors[:, 0]
    if has_few_rows:
        # This eigenvector has a weight for each row. The component is the rows' weighted sum.
        component = centred.T @ component
    return component / np.linalg.norm(component)


def fit_and_score(
    layers: Iterable[tuple[Floats32, Floats32]], wrong: Labels, splits: Sequence[Split]
) -> list[Doubles]:
    """Fit once for each split, and return the log-odds that each of its test items is wrong.

    Args:
        layers: Two arrays for each layer. The first is [n, 4, d], with the ordinary state and the
            three gaps of n labelled items. The second is [m, 1, d], with only the ordinary state of
            m items to score, since scoring needs no gaps. `layers` is iterated only once, so
            only one layer need be in memory at a time.
        wrong: [n] Whether each labelled item is wrong.
        splits: Which items each fit trains on and scores.
    """
    # For each split, a list with one array [items, pairs] for each layer.
    train_features: list[list[Doubles]] = [[] for _ in splits]
    test_features: list[list[Doubles]] = [[] for _ in splits]
    for labelled_states, states_to_score in layers:
        for index, split in enumerate(splits):
            train_states = labelled_states[split.train]
            # On axis 1, slot 0 is the ordinary state, and each further slot is one pair's gap.
            gap_slots = range(1, train_states.shape[1])
            components = [first_component(train_states[:, slot]) for slot in gap_slots]
            directions = np.stack(components, axis=1)  # [d, pairs]
            train_features[index].append(train_states[:, 0] @ directions)
            test_features[index].append(states_to_score[split.test, 0] @ directions)

    scores = []
    for index, split in enumerate(splits):
        train = np.stack(train_features[index], axis=1)  # [items, layers, pairs]
        test = np.stack(test_features[index], axis=1)
        scores.append(_regress_on_best_layers(train, wrong[split.train], test))
    return scores


def _regress_on_best_layers(train: Doubles, wrong: Labels, test: Doubles) -> Doubles:
    """Choose each pair's layer, fit the regression, and return the test items' log-odds.

    The features `train` and `test` are [items, layers, pairs].
    """
    # Imported here because these are slow to load, and a report imports this module but never fits.
    from scipy.stats import rankdata
    from sklearn.linear_model import LogisticRegression

    # The best layer has the AUROC that is furthest from chance. An AUROC below chance is as useful,
    # because the regression can give the feature a negative weight. AUROC rises linearly with the
    # mean rank of the wrong items, so the layers are compared by that mean rank.
    n_items, _, n_pairs = train.shape
    mean_wrong_rank = rankdata(train, axis=0)[wrong].mean(axis=0)  # [layers, pairs]
    chance_rank = (n_items + 1) / 2  # The mean of the ranks 1 to n.
    best_layers = np.abs(mean_wrong_rank - chance_rank).argmax(axis=0)  # [pairs]
    # Column p of `best_train` is `train[:, best_layers[p], p]`.
    pairs = np.arange(n_pairs)
    best_train = train[:, best_layers, pairs]  # [items, pairs]
    best_test = test[:, best_layers, pairs]

    # Centring helps the solver converge. It does not change the optimal scores, because the
    # intercept absorbs the shift and is not penalised.
    centre = best_train.mean(axis=0)
    # The penalty is scikit-learn's default, C=1. `tol` and `max_iter` let the solver converge.
    regression = LogisticRegression(tol=1e-8, max_iter=10_000)
    regression.fit(best_train - centre, wrong)
    return np.asarray(regression.decision_function(best_test - centre))
