"""What the report says of its inputs and comparisons holds for each kind of task."""

import json

import numpy as np
from analysis.test_like_with_like import write_log
from made_runs import Report, make_cell, make_run


def write_choice_log(folder):
    """Write a log of 60 multiple-choice items."""
    rng = np.random.default_rng(0)
    write_log(folder, [])
    lines = []
    for n in range(60):
        options = [[str(-rng.exponential()), "False"] for _ in "AB"]
        sample = {"doc_id": n, "doc": {}, "filter": "none", "acc": n % 2}
        sample["arguments"] = [[f"Sum {n}?", f" {letter}"] for letter in "AB"]
        sample |= {"resps": [[option] for option in options], "filtered_resps": options}
        lines.append(json.dumps(sample))
    next(folder.glob("samples_*")).write_text("\n".join(lines))
    return folder


def test_each_family_of_comparisons_is_introduced_with_its_own_count(tmp_path):
    make_cell(make_run(tmp_path / "runs"), 60)
    report = Report(tmp_path / "out", tmp_path / "runs", write_choice_log(tmp_path / "log"))
    n_pairs = len(report.rows("comparisons", family="against_length"))
    lines = report.text.splitlines()
    (generated,) = [line for line in lines if "comparisons are our default" in line]
    (ranked,) = [line for line in lines if "compared with length instead" in line]
    assert generated.startswith("Tasks with generated answers")
    assert "widened for the 3 comparisons" in generated
    assert ranked.startswith("Tasks whose options are ranked")
    assert f"widened for the {n_pairs} comparisons" in ranked


def test_the_scores_of_a_log_are_said_to_be_computed_here(tmp_path):
    choices = Report(tmp_path / "a", write_choice_log(tmp_path / "choices")).text
    texts = Report(tmp_path / "b", write_log(tmp_path / "texts", ["1000", "7"])).text
    assert "scores computed here from its log-likelihoods" in choices
    assert "lengths counted here from its answers" in texts
    assert "not computed here" not in choices + texts


def test_verdicts_from_a_tables_golds_are_said_to_be_computed_here(tmp_path):
    (tmp_path / "t.csv").write_text("gold,prediction,length,doubt\nA,A,3,0.1\nA,B,4,0.9\n")
    report = Report(tmp_path / "out", tmp_path / "t.csv")
    assert "graded here by comparing its predictions with its golds" in report.text
    assert "not computed here" not in report.text


def test_a_mean_over_models_says_why_their_one_shared_task_has_no_length_control(tmp_path):
    rng = np.random.default_rng(0)
    lines = ["model,task,id,correct,length,doubt"]
    for model in ("a", "b"):
        for task in ("shared", f"only_{model}"):
            for item in range(60):
                lines.append(f"{model},{task},{item},{item % 2},{item + 1},{rng.random()}")
    table = tmp_path / "scores.csv"
    table.write_text("\n".join(lines))
    report = Report(tmp_path / "out", table)
    assert "cannot be said: " in report.text
    assert ": None" not in report.text


def test_an_undefined_auroc_is_explained_by_the_seed_that_lacks_it(tmp_path):
    lines = ["seed,id,correct,length,doubt"]
    for item in range(60):
        lines.append(f"0,{item},{item % 2},{item + 1},{item % 7}")
        lines.append(f"1,{item},1,{item + 2},{item % 5}")
    table = tmp_path / "scores.csv"
    table.write_text("\n".join(lines))
    report = Report(tmp_path / "out", table)
    assert "AUROC is undefined: with seed 1, every scored answer (60) is right" in report.text
    assert "AUROC is undefined: with seed 0" not in report.text
