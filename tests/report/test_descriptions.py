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
