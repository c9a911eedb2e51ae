"""The report on score tables and on the authors' score files."""

import gzip
import json
import math

import numpy as np
import pandas as pd
import pytest
from made_runs import Report, make_columns, write_table
from reference_data import reference_file
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, interval, length_controlled

ONE = [("m", "t", 41)]


def report_on(tmp_path, columns, *arguments):
    return Report(tmp_path / "out", write_table(tmp_path / "scores.csv", columns), *arguments)


def per_cell(columns, score="good"):
    cells = pd.DataFrame(columns).groupby(["model", "task", "seed"])
    return cells.apply(lambda c: roc_auc_score(1 - c.correct, c[score]), include_groups=False)


def test_real_scores_give_the_expected_table(tmp_path):
    report = Report(tmp_path, reference_file("mmlu_pro_scores.csv"))
    expected = {
        ("70B", 983, "length"): (0.5993, 0.5237, 0.4433),
        ("70B", 983, "disagreement"): (0.7694, 0.7531, 0.5813),
        ("70B", 983, "question_length"): (0.6073, 0.5852, 0.4217),
        ("8B", 936, "length"): (0.5615, 0.5282, 0.6156),
        ("8B", 936, "disagreement"): (0.8716, 0.8669, 0.8571),
        ("8B", 936, "question_length"): (0.6143, 0.5943, 0.6277),
    }
    for (size, n, score), values in expected.items():
        where = {"model": f"Meta-Llama-3_1-{size}-Instruct", "score": score, "n": str(n)}
        actual = [
            report.number("metrics", metric=m, **where) for m in ("auroc", "auroc_lc", "auprc")
        ]
        assert actual == pytest.approx(values, abs=5e-5)


@pytest.mark.slow
def test_the_authors_own_scores_give_their_published_aurocs(tmp_path):
    report = Report(tmp_path, reference_file("paper_qwen27b_scores.csv"))
    rows = report.rows("metrics", score="ulens", metric="auroc")
    published = {"mmlupro": 0.841, "omnimath": 0.675, "supergpqa": 0.664, "triviaqa": 0.768}
    assert {row["task"]: float(row["value"]) for row in rows} == pytest.approx(published, abs=5e-4)


@pytest.mark.slow
def test_the_budget_curve_of_the_authors_scores(tmp_path):
    report = Report(tmp_path, reference_file("paper_qwen27b_scores.csv"))
    for budget, kept, ulens, length in (("16384", 0.21, 0.633, 0.766), ("", 1, 0.675, 0.672)):
        rows = report.rows("budgets", task="omnimath", budget=budget)
        assert float(rows[0]["kept"]) == pytest.approx(kept, abs=0.005)
        actual = {row["score"]: float(row["auroc"]) for row in rows}
        assert actual == pytest.approx({"ulens": ulens, "length": length}, abs=5e-4)


def test_the_budget_curve_equals_a_plain_filter(tmp_path):
    frame = pd.DataFrame(make_columns([("m", "t", 41), ("m", "t", 42)]))
    frame["status"] = np.where(frame.length > 900, "truncated", "scored")
    report = report_on(tmp_path, frame.to_dict("list"))
    rows = report.rows("budgets", score="good")
    assert [row["budget"] for row in rows][:4] == ["64", "128", "256", "512"]
    for row in rows:
        kept = frame[(frame.status == "scored") & (frame.length <= float(row["budget"] or "inf"))]
        expected = [
            len(kept) / 500,
            kept.groupby("seed").correct.mean().mean(),
            per_cell(kept).mean(),
        ]
        assert bool(row["auroc"]) == (kept.groupby(["seed", "correct"]).size().min() >= 5)
        actual = [float(row[name]) for name in ("kept", "accuracy", "auroc") if row[name]]
        assert actual == pytest.approx(expected[: len(actual)])
    first_finding = report.text.split("## Findings")[1].split("\n- ")[1]
    assert "hit the token budget" in first_finding
    assert "lm_eval " not in report.text


@pytest.mark.slow
def test_averages_go_over_tasks_then_seeds_then_models(tmp_path):
    columns = make_columns([(m, t, s) for m in "ab" for t in "xy" for s in (41, 42, 43)])
    report, cells = report_on(tmp_path, columns), per_cell(columns)
    where = {"task": "mean over tasks", "score": "good", "metric": "auroc"}
    for model, parts in (("a", cells["a"].groupby("seed")), ("all models", cells.groupby("model"))):
        actual = [report.number("averages", c, model=model, **where) for c in ("value", "sd")]
        assert actual == pytest.approx([parts.mean().mean(), parts.mean().std()])
    gap = (cells - per_cell(columns, "length"))["b"].mean()
    assert report.number("comparisons", "difference", model="b", first="good") == pytest.approx(gap)
    raw, controlled, drop = (
        report.number("averages", model="a", task="x", score="length", metric=metric)
        for metric in ("aurc", "aurc_lc", "aurc_drop")
    )
    assert drop == pytest.approx(raw - controlled)
    assert "Before you quote" not in report.text


@pytest.mark.slow
def test_seeds_share_their_draws_and_tasks_do_not(tmp_path):
    """A copy under another seed adds no evidence. Under another task it is taken as new items."""
    base = pd.DataFrame(make_columns(ONE))
    both = pd.concat(
        [base, base.assign(seed=42), base.assign(task="u"), base.assign(task="u", seed=42)]
    )
    report = report_on(tmp_path, both.to_dict("list"), "--resamples", 600)

    def width(name, **where):
        where |= {"score": "good", "metric": "auroc"}
        return report.number(name, "high", **where) - report.number(name, "low", **where)

    alone, plain = width("metrics", task="t", seed="41"), interval(1 - base.correct, base.good)
    assert alone == pytest.approx(plain.high - plain.low, rel=0.15)
    assert width("averages", task="t") == pytest.approx(alone)
    assert width("averages", task="mean over tasks") == pytest.approx(alone / 2**0.5, rel=0.15)


def test_unequal_cells_are_named_and_each_task_counts_once(tmp_path):
    columns = make_columns([("a", "x", 41), ("a", "x", 42), ("a", "y", 41), ("b", "x", 41)])
    report, cells = report_on(tmp_path, columns), per_cell(columns)
    where = {"score": "good", "metric": "auroc"}
    (mean,) = report.rows("averages", model="a", task="mean over tasks", **where)
    assert float(mean["value"]) == pytest.approx(cells["a"].groupby("task").mean().mean())
    assert mean["sd"] == ""
    assert "unequal seeds (x: 41, 42; y: 41)" in mean["note"]
    across = report.number("averages", model="all models", **where)
    assert across == pytest.approx(cells[:, "x"].groupby("model").mean().mean())
    assert "That leaves out y." in report.text


def test_a_task_with_too_few_items_is_set_apart_from_averages_and_comparisons(tmp_path):
    large, small = (
        make_columns([("m", "x", 41), ("m", "y", 41)]),
        make_columns([("m", "z", 41)], 60),
    )
    report = report_on(tmp_path, {name: [*large[name], *small[name]] for name in large})
    actual = report.number("averages", task="mean over tasks", score="good", metric="auroc")
    assert actual == pytest.approx(per_cell(large).mean())
    assert "z is left out of the averages: length control needs about 200" in report.text
    compared = {row["task"]: row["n"] for row in report.rows("comparisons", first="good")}
    assert compared == {"mean over tasks": "500", "z": "60"}


def test_chosen_comparisons_get_bonferronis_level_and_a_plain_verdict(tmp_path):
    columns = make_columns(ONE)
    columns["twin"] = 2 * columns["good"]
    asked = ["good:noise:auroc_lc", "GOOD:twin", "noise:good:aurc", "good:twin"]
    report = report_on(tmp_path, columns, *(f"--compare={text}" for text in asked))
    rows = report.rows("comparisons")
    assert [row["verdict"] for row in rows] == ["better", "not distinguishable here", "worse"]
    assert float(rows[0]["level"]) == pytest.approx(1 - 0.05 / 3)
    assert "good cannot be told apart from twin" in report.text
    assert "equal" not in report.text


def test_missing_scores_and_verdicts_are_counted_and_never_ranked(tmp_path):
    columns = {name: list(values) for name, values in make_columns(ONE, 300).items()}
    wrong, good, length = 1 - np.array(columns["correct"]), columns["good"][:], columns["length"]
    columns["good"][:30], columns["correct"][-10:] = ["", "NaN", "NA"] * 10, [""] * 10
    report = report_on(tmp_path, columns)
    expected = length_controlled(wrong[30:290], good[30:290], length[30:290])
    assert report.number("metrics", score="good", metric="auroc_lc") == pytest.approx(expected)
    assert "only 260 of the 290 scored items have good" in report.text
    assert "| m | t | 41 | 300 | 290 | 10 |" in report.text


@pytest.mark.slow
def test_tables_as_people_save_them_give_the_same_numbers(tmp_path):
    columns = make_columns(ONE)
    expected, frame = report_on(tmp_path, columns).rows("metrics"), pd.DataFrame(columns)
    words = frame.assign(correct=frame.correct.map({1: "TRUE", 0: "no"}), question="Why?")
    sheet = words.rename(columns=str.title).to_csv(sep=";", decimal=",", lineterminator="\r\n")
    errors = frame.assign(error=1 - frame.correct).drop(columns="correct").iloc[::-1]
    saved = {
        "sheet.csv": f"\ufeffMy scores\r\n\r\n{sheet}",
        "errors.jsonl": "\n".join(map(json.dumps, errors.to_dict("records"))),
    }
    for name, text in saved.items():
        (tmp_path / name).write_bytes(text.encode())
        assert Report(tmp_path / "again", tmp_path / name).rows("metrics") == expected


def test_rows_without_ids_are_not_paired_and_the_report_says_so(tmp_path):
    columns = make_columns([("m", "t", 41), ("m", "t", 42)])
    del columns["id"]
    report = report_on(tmp_path, columns)
    assert len({row["id"] for row in report.rows("items")}) == 500
    assert "add an id column" in report.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("correct,length,s\n1,5,0.1\n0,,0.2", "line 3: `length` must be a number"),
        ("correct,length,s\n1,5,0.1\n0,6,0.2\n0,6,oops", "line 4: 'oops' in 's' is not a number"),
        ("correct,length\n1,5\n0.5,6", "line 3: '0.5' in 'correct'"),
        ("correct,error,length\n1,0,5\n1,1,6", "line 3: `correct` and `error`"),
        ("id,correct,length\na,1,5\nb,1,5\na,0,6", "line 4: id 'a' is also on line 2"),
        ("model,correct,length\nm,1,5\n,0,6", "line 3: `model` is blank"),
        ("task,correct,length\nQA,1,5\nqa,0,6", "line 3: 'qa' in `task` looks like 'QA'"),
        ("seed,correct,length\n1,1,5\n,0,6", "line 3: `seed` is blank"),
        ("status,correct,length\nscored,1,5\nscored,,6", "line 3: the row is scored but has no"),
        ("status,correct,length\nscored,1,5\ncut,0,6", "line 3: `status` must be one of"),
        ("correct,tokens\n1,5", "no column named 'length'"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(UspaceError, match=message):
        Report(tmp_path / "out", tmp_path / "scores.csv")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compare", "good:nosie"], "names the score 'nosie'. Choose from length, good, noise"),
        (["--compare", "good:noise:auc"], "names the metric 'auc'"),
        (["--compare", "good"], "two different scores"),
        (["--grading", "careful"], "needs a run folder"),
        (["--resamples", "3"], "too few"),
        (["--out", "."], "would overwrite its input"),
        (["--out", "items.csv"], "is a file"),
        (["nowhere"], "There is no nowhere"),
        (["."], "There is no run"),
        (["other.csv"], "both hold m, t, seed 41, with different contents"),
    ],
)
def test_a_mistaken_command_is_refused_with_the_fix(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_table(tmp_path / "other.csv", make_columns(ONE, 9))
    with pytest.raises(UspaceError, match=message):
        Report("out", write_table(tmp_path / "items.csv", make_columns(ONE, 8)), *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("correct", [[1] * 30, [0] * 30, [""] * 30, [1]])
def test_a_table_without_both_kinds_of_answer_gives_no_auroc(tmp_path, correct):
    columns = {"correct": correct, "length": range(len(correct)), "s": range(len(correct))}
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns), figures=1)
    assert math.isnan(report.number("metrics", score="s", metric="auroc"))
    assert "is left out of the averages" in report.text
    assert "nan" not in report.text


def save_method(folder, name, columns, rows=slice(None), **changes):
    folder.mkdir(parents=True, exist_ok=True)
    arrays = {"id": columns["id"], "error": 1 - columns["correct"], "gen_length": columns["length"]}
    arrays |= {"score": columns[name], **changes}
    np.savez(folder / f"{name}.npz", **{key: np.array(v)[rows] for key, v in arrays.items()})


@pytest.mark.slow
def test_the_authors_tree_is_joined_by_id_and_gives_the_tables_numbers(tmp_path):
    columns, cell = make_columns([("m", "omni_s_math", 41)]), tmp_path / "scores/m/omni_s_math_s41"
    save_method(cell, "good", columns)
    save_method(cell, "length", columns)
    save_method(cell, "noise", columns, slice(None, None, -1))
    expected = report_on(tmp_path, columns).rows("metrics")
    for path in (tmp_path, tmp_path / "scores", cell):
        assert Report(tmp_path / "again", path).rows("metrics") == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"id": np.array(["a", "b"], dtype=object)}, "Pickled objects are never loaded"),
        ({"id": ["q0", "q0"]}, "item q0 appears twice"),
        ({"error": [0, 2]}, "item q1 has an error other than 0 or 1"),
        ({"gen_length": [1, 2]}, "do not describe the same answers"),
        ({"score": [1]}, "one value per item"),
    ],
)
def test_faulty_score_files_are_refused(tmp_path, changes, message):
    columns = make_columns(ONE, 2)
    save_method(tmp_path / "m/t_s1", "good", columns)
    save_method(tmp_path / "m/t_s1", "noise", columns, **changes)
    with pytest.raises(UspaceError, match=message):
        Report(tmp_path / "out", tmp_path)


def test_a_gzipped_table_gives_its_model_the_same_name(tmp_path):
    columns = {k: v for k, v in make_columns([("m", "t", 41)]).items() if k != "model"}
    packed = tmp_path / "Qwen3-0.6B.csv.gz"
    packed.write_bytes(gzip.compress(write_table(tmp_path / "t.csv", columns).read_bytes()))
    assert {row["model"] for row in Report(tmp_path / "out", packed).rows("items")} == {
        "Qwen3-0.6B"
    }


def test_a_tasks_verdict_does_not_grade_an_undecided_answer(tmp_path):
    columns = make_columns([("m", "t", 1)])
    is_undecided = np.arange(250) % 10 == 0
    columns["status"] = np.where(is_undecided, "ungraded", "scored")
    columns["why_ungraded"] = np.where(is_undecided, "undecided", "")
    columns["correct"] = np.where(is_undecided, "", columns["correct"])
    plain = Report(tmp_path / "plain", write_table(tmp_path / "t.csv", columns))
    columns["task_correct"] = np.where(is_undecided, "1", "")
    flagged = Report(tmp_path / "flagged", write_table(tmp_path / "t.csv", columns))
    assert flagged.rows("items") == plain.rows("items")
    assert flagged.rows("best") == plain.rows("best")


def test_without_forced_answers_a_task_keeps_its_verdicts_on_truncated_ones(tmp_path):
    columns = make_columns([("m", "t", 1)])
    rows = np.arange(250)
    is_cut, is_forced = rows % 10 == 0, rows % 7 == 0
    columns |= {"status": np.where(is_cut, "truncated", "scored"), "forced": 1 * is_forced}
    columns["task_correct"] = columns["correct"]
    report = Report(tmp_path / "out", write_table(tmp_path / "t.csv", columns))
    actual = report.number("averages", items="unforced", metric="acc_all")
    assert actual == pytest.approx(columns["correct"][~is_forced].mean())
    section = report.text.partition("## Without forced answers")[2].partition("\n## ")[0]
    assert "| All answers |" in section
    assert "Unscored as wrong" not in section
