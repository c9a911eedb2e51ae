"""Results that join several partly labelled cells must be those of the fully labelled cells."""

import numpy as np
import pandas as pd
import pytest

from lm_eval_uspace import analyze, load_gate
from lm_eval_uspace.cli import main

N = 6000
NOWHERE = np.zeros(N, bool)


def made_cell(rng, model, seed, *, truncated, labelled):
    """Return a score table of which 70% of the finished answers are right."""
    right = rng.random(N) < 0.7
    return pd.DataFrame(
        {
            "model": model,
            "seed": seed,
            "id": np.arange(N),
            "status": np.select([truncated, labelled], ["truncated", "scored"], "ungraded"),
            "correct": np.where(labelled & ~truncated, right, np.nan),
            "length": rng.integers(20, 400, N),
            "prediction": np.where(right, "A", "B"),
        }
    )


def label_masks(rng, layout):
    """Return which answers of two cells have a label."""
    first, second = rng.random((2, N)) < 0.3
    return {"same": (first, first), "apart": (first, second), "one": (~NOWHERE, second)}[layout]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["same", "apart", "one"])
def test_two_models_are_compared_with_their_failures_in_proportion(layout):
    rng = np.random.default_rng(0)
    first, second = label_masks(rng, layout)
    cells = [
        made_cell(rng, "a", 1, truncated=rng.random(N) < 0.4, labelled=first),
        made_cell(rng, "b", 1, truncated=NOWHERE, labelled=second),
    ]
    report = analyze(pd.concat(cells), compare_models="a:b", cascade="a:b", resamples=100)
    (gap,) = report.models.query("metric == 'acc_all'").value
    assert gap == pytest.approx(-0.4 * 0.7, abs=0.07)
    first_alone = report.cascade.query("share == 0").accuracy
    assert first_alone.mean() == pytest.approx(0.6 * 0.7, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["same", "apart", "one"])
@pytest.mark.parametrize("fail_together", [True, False])
def test_votes_have_the_failures_in_proportion(layout, fail_together):
    rng = np.random.default_rng(0)
    first, second = label_masks(rng, layout)
    truncated = rng.random((2, N)) < 0.3
    cells = [
        made_cell(rng, "a", 1, truncated=truncated[0], labelled=first),
        made_cell(rng, "a", 2, truncated=truncated[0 if fail_together else 1], labelled=second),
    ]
    votes = analyze(pd.concat(cells), resamples=100).votes
    (one_answer,) = votes.query("method == 'majority' and k == 1").value
    assert one_answer == pytest.approx(0.7 * 0.7, abs=0.05)


@pytest.mark.slow
def test_a_gate_weighs_its_tasks_by_their_answers_and_not_by_their_labels(tmp_path):
    """One task is never wrong and fully labelled. Of the other, a tenth is labelled."""
    rng = np.random.default_rng(0)
    doubt = rng.random(2 * N)
    is_hard = np.arange(2 * N) >= N
    wrong = is_hard & (rng.random(2 * N) < doubt)
    labelled = ~is_hard | (rng.random(2 * N) < 0.1)
    frame = pd.DataFrame({"task": np.where(is_hard, "hard", "easy"), "doubt": doubt})
    frame["length"] = rng.integers(20, 400, 2 * N)
    frame["correct"] = np.where(labelled, ~wrong, np.nan)
    table, gate = str(tmp_path / "scores.csv"), str(tmp_path / "gate.json")
    frame.to_csv(table, index=False)

    assert main(["calibrate", table, "--risk", "0.15", "--out", gate]) == 0
    kept = ~np.asarray(load_gate(gate).defers(frame))
    assert kept.mean() > 0.2
    assert wrong[kept].mean() <= 0.15

    frame.assign(doubt=0).to_csv(table, index=False)  # All are kept, and a quarter is wrong.
    assert main(["apply", gate, table]) == 3
