"""Score tables as people publish them: with golds, lists, texts and truncated answers."""

import numpy as np
import pandas as pd
import pytest

from lm_eval_uspace import UspaceError
from lm_eval_uspace.analysis.read.inputs import read_inputs


@pytest.fixture(params=["csv", "jsonl", "parquet", "frame"])
def read(request, tmp_path):
    """Return a function that reads some columns as a score table, in each format in turn."""

    def read_columns(**columns):
        frame = pd.DataFrame(columns)
        if "length" not in frame:
            frame["length"] = 10
        path = tmp_path / f"scores.{request.param}"
        if request.param == "csv":
            frame.to_csv(path, index=False)
        elif request.param == "jsonl":
            frame.to_json(path, orient="records", lines=True)
        elif request.param == "parquet":
            frame.to_parquet(path)
        return read_inputs([frame if request.param == "frame" else path])

    return read_columns


def outcomes(inputs):
    (cell,) = inputs.table.cells
    verdicts = np.where(cell.wrong, "wrong", "right")
    return np.where(cell.scored, verdicts, cell.status).tolist()


def test_a_prediction_is_right_if_it_equals_its_gold(read):
    cases = [
        ("B", "B", "right"),
        ("B", " (b) ", "right"),
        ("B", "C", "wrong"),
        ("1000", "1,000", "right"),
        ("0.5", ".50", "right"),
        ("5", "-5", "wrong"),
        ("None", "none", "right"),
        ("B", None, "no_answer"),
        ("B", "NA", "no_answer"),
        (None, "B", "ungraded"),
    ]
    golds, predictions, expected = zip(*cases, strict=True)
    assert outcomes(read(gold=golds, prediction=predictions)) == list(expected)


def test_numbered_options_stay_equal_when_a_gap_makes_floats_of_them(read):
    inputs = read(gold=[0, 1, 2], prediction=[0, 2, None])
    assert outcomes(inputs) == ["right", "wrong", "no_answer"]
    assert inputs.table.cells[0].info.scores == ("length",)


def test_any_entry_of_a_list_of_golds_is_right(read):
    inputs = read(gold=[["Paris", "Lutetia"], ["Rome"]], prediction=["lutetia", "Paris"])
    assert outcomes(inputs) == ["right", "wrong"]


def test_a_column_correct_overrules_the_golds(read):
    inputs = read(gold=["A", "A"], prediction=["A", "B"], correct=[0, 1])
    assert outcomes(inputs) == ["wrong", "right"]


def test_a_truncated_answer_stays_truncated(read):
    inputs = read(
        gold=["A"] * 3, prediction=["A", None, None], status=["scored", "truncated", "scored"]
    )
    assert outcomes(inputs) == ["right", "truncated", "no_answer"]


def test_golds_without_predictions_are_refused(read):
    with pytest.raises(UspaceError, match="--column prediction=NAME"):
        read(gold=["A", "B"], guess=["A", "B"])


def test_letters_beside_numbered_golds_are_refused(read):
    with pytest.raises(UspaceError, match="no prediction equals any gold"):
        read(gold=[0, 1] * 5, prediction=["A", "B"] * 5)


def test_lists_and_texts_are_passed_over_and_named(read):
    inputs = read(
        correct=[1, 0, 1],
        logprobs=[[-0.1, -2.0], [-0.5], []],
        single=[np.array([0.5])] * 3,
        usage=[{"tokens": 3}] * 3,
        joined=["0.1;0.2", "0.3;0.4", "0.5"],
        date=["2025-01-02"] * 3,
        reply=["It is 4.", "5", "Six"],
        doubt=[0.1, 0.9, 0.2],
    )
    assert inputs.table.cells[0].info.scores == ("length", "doubt")
    assert "logprobs, single, usage, joined, date and reply" in " ".join(inputs.notes)


def test_a_typo_among_numbers_is_an_error_that_names_its_place(read):
    with pytest.raises(UspaceError, match=r"(line [34]|row 2): '0.3x' in 'doubt' is not a number"):
        read(correct=[1, 0, 1, 0], doubt=["0.1", "0.2", "0.3x", "0.1"])


@pytest.mark.parametrize("scatter", [0, 8])
def test_a_pile_at_the_maximum_length_is_called_probably_truncated(read, scatter):
    rng = np.random.default_rng(0)
    budgets = 1024 - rng.integers(0, scatter + 1, 400)
    length = np.minimum(rng.lognormal(6, 0.7, 400).round(), budgets)
    inputs = read(correct=rng.integers(0, 2, 400), length=length)
    assert "probably truncated" in " ".join(inputs.notes)


@pytest.mark.parametrize("longest", [1, 3, 20, 1000])
def test_lengths_that_are_spread_evenly_are_not_called_truncated(read, longest):
    rng = np.random.default_rng(0)
    inputs = read(correct=rng.integers(0, 2, 400), length=rng.integers(1, longest + 1, 400))
    assert inputs.notes == []


def test_a_parquet_file_has_no_size_limit_and_may_hold_categories(tmp_path, monkeypatch):
    monkeypatch.setattr("lm_eval_uspace.data.tables.reading.MAX_FILE_BYTES", 100)
    frame = pd.DataFrame({"Model": pd.Categorical(["b", None, "a"]), "length": [1, None, 2]})
    frame.assign(correct=[True, None, False]).to_parquet(tmp_path / "scores.parquet")
    cells = read_inputs([tmp_path / "scores.parquet"]).table.cells
    assert [(cell.model, cell.wrong.tolist()) for cell in cells] == [("a", [True]), ("b", [False])]
