"""Approximate the bootstrap resamples of a large sample, without measuring each of them.

In a large sample, one answer moves a metric only a little, and the effects of several answers add
up. An answer's effect is its *influence*: how far the metric falls when that answer is left out.
The metric of a resample is then close to

    the sample's value + the sum over the answers of (times drawn - 1) * influence,

which is one matrix product for all resamples. For AUROC, this gives DeLong's standard error. The
draws are those of the full bootstrap, so resamples stay paired across scores, seeds and models.

`bootstrap.py` uses `LinearisedSample` wherever `is_large_sample` allows it. The influences come
from `jackknife.py`, and benchmarks/linearised.py measures the coverage of the resulting intervals.

Shapes use n for the number of answers, k for scores, M for metrics and R for resamples. `counts`
[n, R] says how often each resample draws each answer. Several answers can belong to one question.

A metric's name says how it uses the bins of answers with similar length:

- `auroc` is a *raw* metric, which ignores the bins. `METRICS_WITHOUT_LENGTH` lists these metrics.
- `auroc_lc` is length-controlled: it is computed within each usable bin, and then averaged.
- `auroc_bal` (`BALANCED_AUROC`) is like `auroc_lc`, but also removes length's effect within a bin.
- `auroc_in_bins` is the raw metric, computed on the answers of all usable bins together.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm_eval_uspace.analysis.stats.arrays import (
    BALANCED_AUROC,
    IN_BINS_METRICS,
    METRICS_WITHOUT_LENGTH,
    Bools,
    Floats,
    Ints,
)
from lm_eval_uspace.analysis.stats.balanced import balanced_lead
from lm_eval_uspace.analysis.stats.bins import (
    BINS,
    AnchoredEdges,
    bin_boundaries,
    mean_over_bins,
    resampled_bin,
    usable_bins,
)
from lm_eval_uspace.analysis.stats.jackknife import (
    balanced_lead_without_each,
    ranking_metrics_without_each,
)
from lm_eval_uspace.analysis.stats.ranking import ranking_metrics

MIN_QUESTIONS = 2000
"""The fewest questions in a large sample. Below this, the full bootstrap is fast enough."""
MIN_PER_VERDICT = 20
"""The fewest wrongly answered questions, and the fewest correct ones, that an approximation needs.

The limit applies to each set of answers that is approximated, such as one bin or the whole sample.
With m questions in the smaller group, the approximate variance has a relative error of about 1 / m.
"""

# A bin's *lead* is its balanced AUROC rescaled to the range from -1 to 1, that is 2 * AUROC - 1.
# Bins are averaged on this scale, on which chance is 0 and stays exactly 0 despite rounding.
_LEAD = "lead"
# `counts` is converted to floats in chunks of about this many entries, which fit in the CPU cache.
_COUNTS_PER_CHUNK = 50_000


def is_large_sample(wrong: Bools, questions: Ints) -> bool:
    """Return whether a sample has enough questions, and wrong and right answers, to approximate.

    Questions are counted, and not answers, because a question's answers are drawn together.
    """
    if len(np.unique(questions)) < MIN_QUESTIONS:
        return False
    # There are `BINS` length bins, and the average bin must reach `MIN_PER_VERDICT`.
    return _n_with_rarer_verdict(wrong, questions) >= BINS * MIN_PER_VERDICT


def _n_with_rarer_verdict(wrong: Bools, questions: Ints) -> int:
    """Count the questions with a wrong answer and those with a right one. Return the smaller."""
    n_answered_wrongly = len(np.unique(questions[wrong]))
    n_answered_correctly = len(np.unique(questions[~wrong]))
    return min(n_answered_wrongly, n_answered_correctly)


class _Answers(NamedTuple):
    """Some answers, in rising order of length."""

    wrong: Bools
    """[n] Whether each answer is wrong."""
    length: Floats
    """[n] The answers' lengths."""
    scores: Floats
    """[k, n] The scores, without NaN."""
    questions: Ints
    """[n] A number for each answer's question."""

    def take(self, selection: slice | Bools) -> "_Answers":
        """Return the answers in a range or a mask."""
        return _Answers(
            wrong=self.wrong[selection],
            length=self.length[selection],
            scores=self.scores[:, selection],
            questions=self.questions[selection],
        )


class _Linearisation(NamedTuple):
    """The values of M metrics on some answers, and each answer's influence on them."""

    values: Floats
    """[M, k, 1] The metrics with every answer counted once."""
    influence: Floats
    """[M, k, n] Each answer's influence, centred so that the influences sum to 0 over the answers.

    Without the centring, drawing every answer twice would change the approximate metrics.
    """

    def approximate(self, counts: Ints) -> Floats:
        """Return the metrics [M, k, R], given how often each answer is drawn [n, R]."""
        n_answers, n_resamples = counts.shape
        influence = self.influence.reshape(-1, n_answers)  # [M * k, n]
        # The influences sum to 0, so influence @ (counts - 1) equals influence @ counts.
        change = np.zeros((len(influence), n_resamples))
        answers_per_chunk = max(1, _COUNTS_PER_CHUNK // n_resamples)
        for start in range(0, n_answers, answers_per_chunk):
            chunk = slice(start, start + answers_per_chunk)
            change += influence[:, chunk] @ counts[chunk].astype(np.float64)
        return self.values + change.reshape(*self.values.shape[:2], n_resamples)


def _measure(answers: _Answers, metrics: Sequence[str], counts: Ints) -> Floats:
    """Compute `metrics` exactly, as [M, k, R]. Each is `_LEAD` or in `METRICS_WITHOUT_LENGTH`."""
    results = {}
    ranking_names = [metric for metric in metrics if metric != _LEAD]
    if ranking_names:
        results.update(ranking_metrics(answers.wrong, answers.scores, counts, ranking_names))
    if _LEAD in metrics:
        results[_LEAD] = balanced_lead(answers.wrong, answers.length, answers.scores, counts)
    return np.array([results[metric] for metric in metrics])


def _linearise(answers: _Answers, metrics: Sequence[str]) -> _Linearisation | None:
    """Linearise the metrics of `_measure`.

    Returns:
        None if wrong or right answers are so few that a single one matters too much, or if a metric
        is undefined. The caller must then measure each resample exactly.
    """
    if _n_with_rarer_verdict(answers.wrong, answers.questions) < MIN_PER_VERDICT:
        return None

    every_answer_once = np.ones((len(answers.wrong), 1), np.int16)
    values = _measure(answers, metrics, every_answer_once)
    without_each = ranking_metrics_without_each(answers.wrong, answers.scores)
    if _LEAD in metrics:
        without_each[_LEAD] = balanced_lead_without_each(
            answers.wrong, answers.length, answers.scores
        )
    influence = values - np.array([without_each[metric] for metric in metrics])

    # A balanced AUROC can be undefined, on all the answers or without one of them.
    if np.isnan(influence).any():
        return None
    return _Linearisation(values, influence - influence.mean(axis=-1, keepdims=True))


class _BinResults(NamedTuple):
    """The size and the metrics of every bin in every resample."""

    sizes: Ints
    """[bins, R] The number of answers."""
    errors: Ints
    """[bins, R] The number of wrong answers."""
    values: Floats
    """[bins, M, k, R] The metrics, which are NaN for an empty bin."""


class LinearisedSample:
    """A large sample that approximates its metrics in any resample.

    Each bin is linearised separately, and the bins are then averaged as in the full bootstrap.
    Every resample has slightly different bin edges. `AnchoredEdges` snaps those edges to a few
    fixed positions, so that many resamples share a bin and its linearisation. A bin that cannot be
    linearised is computed exactly in each resample, using the edges from before the snapping.

    Args:
        wrong: [n] Whether each answer is wrong.
        length: [n] The answers' lengths, which must be in rising order.
        scores: [k, n] The scores, without NaN.
        questions: [n] A number for each answer's question.
        metrics: The names of the metrics to compute, such as "auroc", "auroc_lc" or "auroc_bal".
    """

    def __init__(
        self, wrong: Bools, length: Floats, scores: Floats, questions: Ints, metrics: Sequence[str]
    ) -> None:
        self._answers = _Answers(wrong, length, scores, questions)
        self._metrics = metrics
        self._edges = AnchoredEdges(length)

        # Both "auroc" and "auroc_in_bins" need the raw metric "auroc".
        without_suffix = [name.removesuffix("_in_bins") for name in metrics]
        raw = {name for name in without_suffix if name in METRICS_WITHOUT_LENGTH}
        # "auroc_lc" needs "auroc" in each bin separately.
        per_bin = {name.removesuffix("_lc") for name in metrics if name.endswith("_lc")}
        # `_linearise` needs at least one metric, so both lists always include "auroc".
        self._raw_names = sorted(raw | {"auroc"})
        self._bin_metrics = sorted(per_bin | {"auroc"})
        if BALANCED_AUROC in metrics:
            self._bin_metrics.append(_LEAD)

        # The linearisations so far, by the bin's (start, stop). Later calls reuse them.
        self._bin_linearisations: dict[tuple[int, int], _Linearisation | None] = {}
        # The same for the raw metrics, by the bytes of the mask that selects the answers.
        self._raw_linearisations: dict[bytes, _Linearisation | None] = {}

    def evaluate(self, counts: Ints) -> dict[str, Floats]:
        """Approximate each metric as [k, R], given how often each answer is drawn [n, R].

        The result can also hold metrics that were computed along the way, such as "auroc".
        """
        every_answer = np.ones(len(counts), bool)
        results = self._raw_metrics(every_answer, counts)
        if all(metric in METRICS_WITHOUT_LENGTH for metric in self._metrics):
            return results

        # [bins + 1, R] The bins' edges, as answer indices. Bin b runs from edge b to edge b + 1.
        exact_boundaries = bin_boundaries(self._answers.length, counts)
        boundaries = self._edges.snap(exact_boundaries)
        bins = self._evaluate_bins(counts, boundaries, exact_boundaries)
        for index, metric in enumerate(self._bin_metrics):
            mean = mean_over_bins(bins.values[:, index], bins.sizes)
            if metric == _LEAD:
                results[BALANCED_AUROC] = 0.5 + mean / 2  # Convert the lead back to an AUROC.
            else:
                results[f"{metric}_lc"] = mean

        # `auroc_in_bins` equals the raw `auroc`, except in resamples that have an unusable bin.
        for metric in set(self._metrics).intersection(IN_BINS_METRICS):
            raw_metric = metric.removesuffix("_in_bins")
            results[metric] = results[raw_metric].copy()
            # A usable bin is large enough, and has the answers that the metric needs. For example,
            # AUROC needs both right and wrong answers, but AUPRC needs only wrong ones.
            is_unusable = ~usable_bins(bins.sizes, bins.errors, raw_metric)
            for is_kept, resamples in _kept_answers(boundaries, is_unusable):
                recomputed = self._raw_metrics(is_kept, counts[:, resamples])
                results[metric][:, resamples] = recomputed[raw_metric]
        return results

    def _raw_metrics(self, is_kept: Bools, counts: Ints) -> dict[str, Floats]:
        """Approximate the metrics that need no bins, each [k, R], on the answers of a mask [n]."""
        key = is_kept.tobytes()
        if key not in self._raw_linearisations:
            self._raw_linearisations[key] = _linearise(self._answers.take(is_kept), self._raw_names)

        linearisation = self._raw_linearisations[key]
        kept_counts = counts if is_kept.all() else counts[is_kept]  # Avoid a needless copy.
        if linearisation is None:
            values = _measure(self._answers.take(is_kept), self._raw_names, kept_counts)
        else:
            values = linearisation.approximate(kept_counts)
        return dict(zip(self._raw_names, values, strict=True))

    def _evaluate_bins(self, counts: Ints, boundaries: Ints, exact_boundaries: Ints) -> _BinResults:
        """Evaluate every bin, given the resamples' snapped and exact edges [bins + 1, R]."""
        n_resamples = counts.shape[1]
        n_scores = len(self._answers.scores)
        bins = _BinResults(
            sizes=np.zeros((BINS, n_resamples), np.intp),
            errors=np.zeros((BINS, n_resamples), np.intp),
            values=np.full((BINS, len(self._bin_metrics), n_scores, n_resamples), np.nan),
        )
        for bin_index in range(BINS):
            both_edges = slice(bin_index, bin_index + 2)
            # The resamples in which this bin has the same snapped edges are evaluated together.
            for (start, stop), resamples in _distinct_columns(boundaries[both_edges]):
                if start == stop:  # An empty bin keeps its size of 0 and its NaN metrics.
                    continue
                linearisation = self._bin_linearisation(start, stop)
                if linearisation is None:
                    exact_starts, exact_stops = exact_boundaries[both_edges, resamples]
                    selected_counts = counts[:, resamples]
                    # `span` is the slice of answers that covers this bin in all these resamples.
                    # `bin_counts` [span, resamples] is 0 outside each resample's exact edges.
                    span, bin_counts = resampled_bin(selected_counts, exact_starts, exact_stops)
                    if span.start == span.stop:  # The bin is empty between its exact edges.
                        continue
                    values = _measure(self._answers.take(span), self._bin_metrics, bin_counts)
                else:
                    span = slice(start, stop)
                    bin_counts = counts[span, resamples]
                    values = linearisation.approximate(bin_counts)

                is_wrong = self._answers.wrong[span]
                bins.sizes[bin_index, resamples] = bin_counts.sum(axis=0)
                bins.errors[bin_index, resamples] = bin_counts[is_wrong].sum(axis=0)
                bins.values[bin_index][..., resamples] = values
        return bins

    def _bin_linearisation(self, start: int, stop: int) -> _Linearisation | None:
        """Return the linearisation of the bin that holds the answers from `start` up to `stop`."""
        if (start, stop) not in self._bin_linearisations:
            answers = self._answers.take(slice(start, stop))
            self._bin_linearisations[start, stop] = _linearise(answers, self._bin_metrics)
        return self._bin_linearisations[start, stop]


def _kept_answers(boundaries: Ints, is_unusable: Bools) -> Iterator[tuple[Bools, Bools | slice]]:
    """Group the resamples by their unusable bins, and skip the resamples that keep every answer.

    Args:
        boundaries: [bins + 1, R] Where each resample's bins start and stop.
        is_unusable: [bins, R] Whether a bin cannot be used.

    Yields:
        A mask [n] of the answers in usable bins, and an index that selects the group's resamples.
    """
    n_answers = boundaries[-1, 0]  # The end of the last bin, which is the same in all resamples.
    # A usable bin gets the empty range from 0 to 0, so that its edges do not affect the grouping.
    dropped_starts = np.where(is_unusable, boundaries[:-1], 0)
    dropped_stops = np.where(is_unusable, boundaries[1:], 0)
    dropped_ranges = np.vstack([dropped_starts, dropped_stops])  # [2 * bins, R]
    for column, resamples in _distinct_columns(dropped_ranges):
        starts, stops = column[:BINS], column[BINS:]
        is_kept = np.ones(n_answers, bool)
        for start, stop in zip(starts, stops, strict=True):
            is_kept[start:stop] = False
        if not is_kept.all():
            yield is_kept, resamples


def _distinct_columns(table: Ints) -> Iterator[tuple[list[int], Bools | slice]]:
    """Yield each distinct column of `table` [rows, R], and an index that selects its copies."""
    is_pending = np.ones(table.shape[1], bool)
    while is_pending.any():
        first_pending = is_pending.argmax()
        column = table[:, first_pending]
        is_same = (table == column[:, None]).all(axis=0)
        # Usually all columns are equal. A slice then selects them without copying any data.
        occurrences: Bools | slice = slice(None) if is_same.all() else is_same
        yield column.tolist(), occurrences
        is_pending &= ~is_same
