"""Which labelled answers Feature-Gaps is trained on."""

from dataclasses import replace

import numpy as np
import pytest
from analysis.test_counting import answers_without_golds, write_cell
from made_runs import make_run

from lm_eval_uspace import score
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.scores.baselines import gap_states
from lm_eval_uspace.scores.baselines.feature_gaps import FeatureGaps
from lm_eval_uspace.store.stored_scores import stored_scores
from lm_eval_uspace.store.verdicts import VerdictStore

pytestmark = pytest.mark.slow

TRACES = answers_without_golds([f"Answer {number}." for number in range(300)])
IDS = [trace.item_id for trace in TRACES]
SUREST_FIRST = [trace.item_id for trace in sorted(TRACES, key=lambda t: score(t)["mean_nll"])]


def label(cell, item_ids):
    labels = VerdictStore([cell.run]).labels
    for number, item_id in enumerate(item_ids):
        labels.add([(cell, cell.read(item_id))], number % 2 == 0, file_name="l.csv", line=1)


class NoStates:
    """Stands in for `GapStates`, which needs the model's weights."""

    def __init__(self, scoring):
        pass

    def has(self, trace_ref, with_gaps):
        return True

    def is_finite(self, trace_ref, with_gaps):
        return True

    def make(self, trace_refs, with_gaps):
        pass


@pytest.fixture
def trained_ids(monkeypatch):
    """A function that adds Feature-Gaps to a cell's run, and returns the ids it was trained on."""
    ids = set()

    def fit(self, training, to_score):
        ids.update(trace_ref.item.id for trace_ref in training)
        return dict.fromkeys(to_score, 0.0)

    def add(cell, *flags):
        ids.clear()
        assert main(["score", str(cell.run.path), "--add", "feature_gaps", *flags]) == 0
        return ids

    monkeypatch.setattr(gap_states, "GapStates", NoStates)
    monkeypatch.setattr(FeatureGaps, "_fit_and_predict", fit)
    return add


@pytest.fixture
def cell(tmp_path):
    return write_cell(make_run(tmp_path / "runs", "a"), TRACES)


def test_a_random_sample_of_labels_is_trained_on(cell, trained_ids):
    sample = np.random.default_rng(0).choice(IDS, 100, replace=False).tolist()
    label(cell, sample)

    assert trained_ids(cell) == set(sample)


def test_labels_on_the_surest_answers_give_no_values_until_a_sample_is_labelled(
    cell, trained_ids, caplog
):
    assert not trained_ids(cell)
    label(cell, SUREST_FIRST[:120])

    assert not trained_ids(cell)
    assert "a biased sample" in caplog.text
    (stored,) = stored_scores(cell)
    assert [record["counts"] for record in stored.records().values()] == [
        {"biased_labels": 1}
    ] * 300

    order = shuffled(IDS)
    label(cell, order[:110])
    labelled = {*SUREST_FIRST[:120], *order[:110]}
    first_gap = next(place for place, item_id in enumerate(order) if item_id not in labelled)

    assert trained_ids(cell) == set(order[:first_gap])


def test_labels_that_only_came_over_from_another_run_are_not_trained_on(cell, trained_ids):
    other = write_cell(make_run(cell.run.path.parent, "b"), TRACES)
    label(other, shuffled(IDS)[:60])

    assert not trained_ids(cell)


def test_biased_labels_of_the_training_task_give_another_task_no_values(cell, trained_ids):
    label(cell, SUREST_FIRST[:120])
    other = cell.run.cell("other", cell.seed, cell.items, "careful")
    other.plan(["new"])
    item = replace(TRACES[0].item, id="new", question="Something else?")
    other.write(replace(TRACES[0], task="other", seed=cell.seed, item=item))

    assert not trained_ids(cell, "--tasks", "other", "--train_task", cell.task)
