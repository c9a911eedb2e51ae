"""The baselines' arithmetic, against worked examples and slow plain versions."""

import math

import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from lm_eval_uspace.scores.baselines.gap_fit import N_FOLDS, Split, assign_folds, fit_and_score
from lm_eval_uspace.scores.baselines.noisy_passes import decompose
from lm_eval_uspace.scores.baselines.samples import Sample
from lm_eval_uspace.scores.baselines.semantic_entropy import (
    cluster_predictions,
    cluster_texts,
    entropies,
)
from lm_eval_uspace.scores.baselines.sentence_sar import sentence_sar


def test_semantic_entropy_matches_a_worked_example():
    # Per token, the samples have probability 0.4, 0.2 and 0.2: the clusters get 3/4 and 1/4.
    samples = [Sample("", n * math.log(p), n, True) for p, n in ((0.4, 2), (0.2, 5), (0.2, 9000))]
    assert entropies(samples, [0, 0, 1]) == pytest.approx([0.562335, 0.636514], abs=1e-6)


def test_identical_samples_have_no_semantic_entropy_and_cost_no_nli_pair():
    def entails(pairs):
        assert not pairs
        return [], []

    ((clusters, _),) = cluster_texts([["Paris"] * 10], entails)
    assert entropies([Sample("Paris", -n / 3, 4, True) for n in range(10)], clusters) == [0, 0]


def test_clustering_in_rounds_equals_the_plain_loop_and_asks_for_no_more_pairs():
    rng = np.random.default_rng(0)
    table = rng.random((12, 12)) < 0.55  # Neither symmetric nor transitive.
    items = [[str(n) for n in rng.integers(12, size=size)] for size in (0, 1, *[10] * 30)]

    def plain(texts):
        firsts = []
        asked = set()

        def entails(a, b):
            asked.add((a, b))
            return table[int(a), int(b)]

        def place(text):
            for index, first in enumerate(firsts):
                if first == text or (entails(first, text) and entails(text, first)):
                    return index
            firsts.append(text)
            return len(firsts) - 1

        return [place(text) for text in texts], len(asked)

    expected = [plain(texts) for texts in items]
    actual = cluster_texts(
        items, lambda pairs: ([table[int(a), int(b)] for a, b in pairs], [False] * len(pairs))
    )
    assert [(clusters, counts["nli_pairs"]) for clusters, counts in actual] == expected


def test_equal_letters_and_equal_maths_share_a_cluster():
    assert cluster_predictions("choice", ["B", "A", "B", "C"]) == [0, 1, 0, 2]
    assert cluster_predictions("math", [r"\frac{1}{2}", "3", "0.5", "3"]) == [0, 1, 0, 1]


def test_sentence_sar_matches_a_worked_example():
    similarity = [[1, 0.5, 0], [0.5, 1, 0], [0, 0, 1]]
    expected = -(math.log(0.2 + 0.1 * 500) + math.log(0.1 + 0.2 * 500) + math.log(0.05)) / 3
    assert sentence_sar(np.log([0.2, 0.1, 0.05]), similarity) == pytest.approx(expected)


def test_sentence_sar_stays_exact_on_traces_of_10000_tokens():
    logprobs = np.array([-3.0, -1.0, -8.0])
    similarity = [[1, 0.9, 0], [0.9, 1, 0], [0, 0, 1]]
    short = sentence_sar(logprobs, similarity)
    assert sentence_sar(logprobs - 1.5 * 10_000, similarity) == pytest.approx(short + 15_000)


def test_tokur_splits_entropy_as_in_a_worked_example():
    probs = torch.tensor([[[0.9, 0.1], [0.5, 0.5]], [[0.1, 0.9], [0.5, 0.5]]])
    expected = [[math.log(2), 0.325083], [math.log(2), math.log(2)]]
    np.testing.assert_allclose(decompose(probs.log()), expected, atol=1e-6)


def made_states(n, width, seed=0):
    """[layers, n, 4, d] In layer 2, the first pair's direction tells wrong from right."""
    rng = np.random.default_rng(seed)
    wrong = rng.random(n) < 0.6
    states = rng.normal(size=(4, n, 4, width))
    states[:, :, 1:, 1] += 9  # A large mean, which a PCA without centring would take instead.
    states[2, :, 1, 0] *= 6
    states[2, :, 0, 0] -= 2.5 * wrong
    return states.astype(np.float32), wrong


def cross_fitted(states, wrong):
    folds = assign_folds(wrong.tolist(), range(len(wrong)))
    splits = [Split(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(N_FOLDS)]
    parts = fit_and_score(zip(states, states, strict=True), wrong, splits)
    return np.concatenate(parts)[np.concatenate([split.test for split in splits]).argsort()]


@pytest.mark.parametrize("width", [12, 100])
def test_feature_gaps_equals_a_plain_version_from_scikit_learn(width):
    states, wrong = made_states(80, width)
    train = np.arange(60)
    test = np.arange(60, 80)
    features = []
    for pair in (1, 2, 3):
        candidates = [
            sign * layer[:, 0] @ PCA(1, svd_solver="full").fit(layer[train, pair]).components_[0]
            for layer in states.astype(float)
            for sign in (1, -1)
        ]
        features.append(max(candidates, key=lambda f: roc_auc_score(wrong[train], f[train])))
    features = np.stack(features, axis=1)
    regression = LogisticRegression(tol=1e-10).fit(features[train], wrong[train])
    (actual,) = fit_and_score(zip(states, states, strict=True), wrong, [Split(train, test)])
    np.testing.assert_allclose(actual, regression.decision_function(features[test]), atol=1e-4)


@pytest.mark.slow
def test_feature_gaps_finds_a_planted_signal_and_is_at_chance_on_shuffled_labels():
    states, wrong = made_states(150, 12)
    assert roc_auc_score(wrong, cross_fitted(states, wrong)) > 0.9
    rng = np.random.default_rng(1)
    shuffled = [rng.permutation(wrong) for _ in range(16)]
    aurocs = [roc_auc_score(labels, cross_fitted(states, labels)) for labels in shuffled]
    assert np.mean(aurocs) == pytest.approx(0.5, abs=0.04)
    # The bound is tight enough to catch a fit that saw its items.
    all_items = [Split(np.arange(150), np.arange(150))]
    layers = list(zip(states, states, strict=True))
    leaky = [roc_auc_score(y, fit_and_score(layers, y, all_items)[0]) for y in shuffled]
    assert np.mean(leaky) > 0.57


def test_folds_are_balanced_and_do_not_depend_on_the_order():
    rng = np.random.default_rng(0)
    labels = np.array([True] * 40 + [False] * 5 + [None] * 3)
    draws = rng.integers(1 << 60, size=48)
    order = rng.permutation(48)
    folds = assign_folds(labels, draws)
    assert np.bincount(folds[:40]).tolist() == [8] * 5
    assert sorted(folds[40:45]) == [0, 1, 2, 3, 4]
    assert assign_folds(labels[order], draws[order]).tolist() == folds[order].tolist()
