"""`load_answers` and `analyze`."""

import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_cell, make_columns, make_run, make_trace
from places import TESTS
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, analyze, load_answers, score, scorer
from lm_eval_uspace.report.content import topic
from lm_eval_uspace.report.views import view_names

pytestmark = pytest.mark.slow

FITTED = ["combined", "probe"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python") / "uspace_runs"
    make_cell(make_run(folder), 230, truncated=10)
    return folder


@pytest.fixture(scope="module")
def written(runs):
    return Report(runs.parent / "out", runs).out


@pytest.fixture
def frame():
    return pd.DataFrame(make_columns([("m", "t", 1)]))


def assert_equals_file(frame, path):
    expected = pd.read_csv(path, usecols=list(frame.columns))
    blanked = frame.mask(frame.isna() | (frame == ""))
    assert len(frame) == len(expected)
    for name in frame:
        values = blanked[name].dropna().tolist()
        if frame[name].dtype.kind == "f":
            values = pytest.approx(values)
        assert expected[name].dropna().tolist() == values, name


def test_the_answers_are_those_of_items_csv_with_their_texts(runs, written):
    answers = load_answers(str(runs))
    columns = pd.read_csv(written / "items.csv").columns.drop(FITTED)
    assert_equals_file(answers[columns], written / "items.csv")
    assert_equals_file(answers[["id", "question", "gold", "answer"]], written / "answers.csv")
    assert not {*FITTED, "trace"} & set(answers.columns)
    assert not set(FITTED) & set(load_answers(written / "items.csv").columns)


def test_traces_stand_in_their_own_rows(runs):
    answers = load_answers(runs, traces=True)
    assert [trace.item_id for trace in answers.trace] == answers.id.tolist()
    assert [score(trace)["ulens"] for trace in answers.trace] == answers.ulens.tolist()


def test_the_rule_can_be_chosen(tmp_path):
    cell = make_cell(make_run(tmp_path), 1, grading="careful")
    cell.write(make_trace(np.random.default_rng(0), "q0", wrong=True, answer="Romania."))
    assert load_answers(tmp_path).correct.tolist() == [0]
    assert load_answers(tmp_path, grading="paper").correct.tolist() == [1]


def test_each_table_is_its_csv_file_and_writing_gives_the_same_files(
    runs, written, tmp_path, monkeypatch
):
    monkeypatch.setattr(topic, "MOST_ILLUSTRATED", 0)
    report = analyze(runs, resamples=100)
    assert {f"{name}.csv" for name in view_names()} == {path.name for path in written.glob("*.csv")}
    for name in view_names():
        assert_equals_file(getattr(report, name), written / f"{name}.csv")
    long_metrics = report.results[report.results.table == "metrics"]
    assert_equals_file(long_metrics[report.metrics.columns], written / "metrics.csv")
    assert report.write(tmp_path) == tmp_path / "report.html"
    for path in written.glob("*.*"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()


def test_a_further_column_is_a_score_and_the_frame_is_left_alone(runs, written):
    answers = load_answers(runs, traces=True)
    answers["Last"] = [trace.entropy[-1] for trace in answers.trace]
    before = answers.copy()
    report = analyze(answers.iloc[::-1], compare="last:ulens", resamples=100)
    pd.testing.assert_frame_equal(answers, before)
    scored = answers[answers.status == "scored"]
    auroc = report.metrics.query("score == 'Last' and metric == 'auroc'").value.item()
    assert auroc == pytest.approx(roc_auc_score(1 - scored.correct, scored.Last))
    assert report.comparisons["first"][0] == "Last"
    from_run = pd.read_csv(written / "metrics.csv").query("score == 'ulens'")
    bounds = report.metrics.query("score == 'ulens'").low.tolist()
    assert bounds == pytest.approx(from_run.low.tolist(), nan_ok=True)


def test_a_frame_as_people_have_it_gives_the_same_numbers(frame):
    expected = analyze(frame, resamples=100).metrics.value.tolist()
    renamed = frame.rename(columns={"length": "Tokens"}).assign(good=-frame.good)
    for data, options in (
        (frame.set_index(["model", "id"]), {}),
        (frame.convert_dtypes(), {}),
        (frame.astype(object).assign(seed=1.0, correct=frame.correct == 1), {}),
        (frame.astype({"model": "category"}).assign(words=[["a"]] * len(frame), answer="7"), {}),
        (renamed, {"column": {"length": "Tokens"}, "confidence": "good"}),
    ):
        values = analyze(data, resamples=100, **options).metrics.value.tolist()
        assert values == pytest.approx(expected, nan_ok=True)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda frame: frame.drop(columns="length"), {}, "no column 'length'"),
        (lambda frame: frame[:0], {}, "no rows"),
        (lambda frame: frame.assign(correct=0.5), {}, "row 0: 'correct' is neither true nor false"),
        (lambda frame: frame.assign(id="a"), {}, "row 1: id 'a' is also on row 0"),
        (lambda frame: frame.assign(Good=1), {}, "two columns named 'good'"),
        (lambda frame: frame.to_numpy(), {}, "Pass the path"),
        (lambda frame: frame, {"resample": 200}, "no option 'resample'. Choose from"),
        (lambda frame: frame, {"compare": "god:length"}, "names the score 'god'"),
        (lambda frame: frame, {"compare": [("good", "length")]}, "takes text"),
        (lambda frame: frame, {"grading": "paper"}, "needs a run folder"),
    ],
)
def test_a_mistake_is_refused_at_once_with_its_cause(change, options, message, frame):
    with pytest.raises(UspaceError, match=message):
        analyze(change(frame), **options)


def test_the_summary_has_a_weak_new_score_and_the_comparisons_that_were_asked_for(runs):
    answers = load_answers(runs)
    answers["weak"] = answers.correct + np.linspace(0, 0.5, len(answers))
    summary = repr(analyze(answers, compare=["weak:length", "weak:msp"], resamples=100))
    assert re.search("^weak  ", summary, re.MULTILINE)
    assert "MSP" in summary.partition("Is the difference real?")[2]


def test_filtered_and_shuffled_rows_with_gaps_are_measured_on_what_is_left(runs):
    @scorer(label="Last entropy")
    def last_entropy(trace):
        return trace.entropy[-1] if trace.entropy[0] > trace.entropy[1] else None

    answers = load_answers(runs, traces=True).drop(columns="last_entropy").iloc[30:]
    answers = answers.sample(frac=1, random_state=0)
    answers["mine"] = answers.trace.map(last_entropy)
    report = analyze(answers, compare="mine:ulens", resamples=100)
    usable = answers.dropna(subset=["correct", "mine"])
    wrong = 1 - usable.correct
    gap = roc_auc_score(wrong, usable.mine) - roc_auc_score(wrong, usable.ulens)
    assert 20 < len(usable) < answers.correct.count()
    assert report.comparisons.n[0] == len(usable)
    assert report.comparisons.difference[0] == pytest.approx(gap)


def test_the_summary_shows_names_as_text(frame):
    report = analyze(frame.assign(model="<b>m</b>"), resamples=100)
    assert "Yes for good" in repr(report)
    assert "&lt;b&gt;m" in report._repr_html_()
    assert "<b>" not in report._repr_html_()


def test_nothing_is_fitted_until_it_is_needed_and_nothing_drawn_until_it_is_written(runs):
    code = (
        "import sys; from lm_eval_uspace import analyze; "
        "report = analyze(sys.argv[1], resamples=100); assert 'sklearn' not in sys.modules; "
        "report.results, repr(report); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code, runs], text=True).split()
    assert not {"matplotlib", "torch", "lm_eval"} & set(loaded)


def test_the_documented_examples_run(runs, monkeypatch):
    monkeypatch.chdir(runs.parent)
    monkeypatch.setattr(topic, "MOST_ILLUSTRATED", 0)
    page = (TESTS.parent / "docs/guides/analyze.md").read_text(encoding="utf-8")
    names = {}
    exec("\n".join(re.findall("```python\n(.*?)```", page, re.DOTALL)), names)
    assert "last_entropy" in set(names["report"].metrics.score)
    assert (runs.parent / "my_report" / "report.html").is_file()


def test_a_table_that_names_no_task_goes_by_its_model_alone():
    frame = pd.DataFrame(make_columns([("m", "t", 1)], n=60)).drop(columns="task")
    result = analyze(frame, resamples=100)
    assert repr(result).splitlines()[1].startswith("  m: ")
    assert set(result.metrics.task) == {"items"}
