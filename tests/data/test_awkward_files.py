"""Files that used to be misread or refused. They were written for this project."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from driving import command
from made_runs import Report, make_columns, write_table
from places import TESTS
from sklearn.metrics import roc_auc_score
from verdicts import graded

from lm_eval_uspace import UspaceError, length_controlled
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.model.options import merge_options

AWKWARD = TESTS / "fixtures" / "awkward"


def items_of(path, **settings):
    items, _ = load_items("custom", file=AWKWARD / path, **settings)
    return sorted(items, key=lambda item: item.id)


@pytest.fixture
def load(tmp_path):
    def load(*rows, **columns):
        (tmp_path / "q").write_text("\n".join(json.dumps({"question": "?", **r}) for r in rows))
        return items_of(tmp_path / "q", columns=columns)

    return load


def test_missing_values_are_no_alias_gold_or_option(caplog):
    peru, italy = items_of("r_na.csv")
    assert peru.aliases == ()
    assert italy.aliases == ("Roma",)
    assert not graded(peru, "Montana").correct
    assert items_of("r_na_opt.csv")[0].options == ("yes", "no")
    assert not caplog.messages
    assert [(item.gold, item.aliases) for item in items_of("nan_alias.jsonl")] == [("Lima", ())]


def test_elsewhere_an_na_stays_and_gets_a_warning(tmp_path, caplog):
    (tmp_path / "q").write_text("question,answer,aliases\nSodium?,NA,\nPeru?,Lima,NA\n")
    assert [(item.gold, item.aliases) for item in items_of(tmp_path / "q")] == [
        ("NA", ()),
        ("Lima", ("NA",)),
    ]
    assert "line 3 (1 in all): an alias is only NA" in caplog.text


@pytest.mark.parametrize(
    "name", ["cp1252.csv", "utf16.txt", "q.jsonl.gz", "q.parquet", "pandas_default.json"]
)
def test_other_ways_of_saving_give_the_same_items(name, tmp_path):
    clean = "question,answer\nCapital of Colombia?,Bogotá\nWho wrote “Emma”?,Austen\n"
    (tmp_path / "clean.csv").write_text(clean, encoding="utf-8")
    named = {"encoding": "cp1252"} if "1252" in name else {}
    assert items_of(name, **named) == items_of(tmp_path / "clean.csv")


@pytest.mark.parametrize("name", ["arc.jsonl", "medqa.jsonl"])
def test_options_may_be_an_object(name, tmp_path):
    (item,) = items_of(name)
    assert item.kind == "choice"
    assert item.options == ("Sun", "Mars")
    assert item.gold == "B"
    frame = pd.read_json(AWKWARD / name, lines=True)
    for save in (frame.to_csv, frame.to_parquet):
        save(tmp_path / "again")
        assert items_of(tmp_path / "again") == [item]


def test_a_gold_may_be_the_files_own_label(load):
    choices = {"text": ["Sun", "Mars", "Io"], "label": ["1", "2", "3"]}
    assert load({"choices": choices, "answerKey": "2"}, answer="answerKey")[0].gold == "B"


def test_a_number_that_could_be_an_index_or_a_text_must_be_declared():
    with pytest.raises(UspaceError, match="line 1: .*index or its text.*answer_index"):
        items_of("mmlu_index.jsonl")
    for column, golds in (("answer_index", "DB"), ("answer_number", "CA"), ("answer_text", "CA")):
        items = items_of("mmlu_index.jsonl", columns={column: "answer"})
        assert "".join(item.gold for item in items) == golds


def test_a_number_is_a_text_where_the_file_shows_it(load):
    options = ["2", "3", "40"]
    assert [
        item.gold
        for item in load({"options": options, "answer": 2}, {"options": options, "answer": 40})
    ] == ["A", "C"]
    with pytest.raises(UspaceError, match="'3' is none of the 3 options"):
        load({"options": options, "answer": 3}, answer_index="answer")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pipe_answer.csv", "line 2 (1 in all): the answer is read as one text"),
        ("gsm8k.jsonl", "line 1 (1 in all): the answer looks like a worked solution"),
        ("latex_single.jsonl", "line 1 (1 in all): LaTeX"),
        ("tsv_quote2.tsv", "line 2: a quotation mark joins 3 lines"),
    ],
)
def test_a_doubtful_line_is_named(name, message, caplog):
    items_of(name)
    (warning,) = caplog.messages
    assert message in warning


def test_ordinary_line_breaks_and_tabs_in_json_are_no_latex(load, caplog):
    load({"question": "Given\nu = 3\ne) equal\n\tand\n\ttotal\nnow", "answer": "x y"})
    assert not caplog.messages


def test_a_letter_without_options_among_multiple_choice_is_refused(load):
    rows = [{"options": "x | y", "answer": "A"}, {"options": "", "answer": "B"}]
    with pytest.raises(UspaceError, match="line 2: the answer is the letter B.*no options"):
        load(*rows)
    assert load(rows[0], {**rows[1], "kind": "short"})[1].kind == "short"


@pytest.mark.parametrize(
    ("typed", "options"),
    [
        ("one\nline more | two", ("one\nline more", "two")),
        ("one |\ntwo", ("one", "two")),
        ("P(A | B)\nP(B | A)", ("P(A | B)", "P(B | A)")),
        ("|x|\n|y|", ("|x|", "|y|")),
        ("A. a | b\nB. c", ("a | b", "c")),
    ],
)
def test_a_line_break_within_an_option_does_not_split_it(load, typed, options):
    assert load({"options": typed, "answer": "(B)"})[0].options == options


def test_a_list_that_could_be_split_two_ways_is_refused(load):
    with pytest.raises(UspaceError, match="at its bars or at its lines"):
        load({"options": "one\nmore|two", "answer": "B"})


def test_own_names_of_columns_are_mapped(load):
    row = {"Problem": "Why?", "answer": "Long story", "final": "So"}
    (item,) = load(row, question="problem", answer="Final")
    assert item.question == "Why?"
    assert item.gold == "So"
    with pytest.raises(UspaceError, match="the file has no column 'none'"):
        load(row, aliases="none")
    with pytest.raises(UspaceError, match="'anser' is not a standard column name"):
        load(row, anser="final")


def test_a_gold_that_looks_like_python_runs_as_text(thinker, tmp_path):
    file = shutil.copy(AWKWARD / "gold_crash.csv", tmp_path)
    metadata = json.dumps({"file": file, "columns": {"question": "Question"}})
    args = f"pretrained={thinker},run_dir={tmp_path / 'runs'},max_gen_toks=4"
    words = ["--model_args", args, "--tasks", "uspace_custom", "--metadata", metadata]
    assert (
        command("--model", "uspace-hf", *words, "--log_samples")["samples"][0]["target"]
        == "[{[1]}]"
    )


def test_a_profile_keeps_its_revision_and_refuses_a_repeated_key():
    assert merge_options("m", AWKWARD / "rev.yaml", {}).revision == "0123456"
    with pytest.raises(UspaceError, match="line 2 repeats `block`"):
        merge_options("m", AWKWARD / "dup.yaml", {})


def test_a_german_spreadsheet_reads_like_a_clean_one(tmp_path):
    rows = Report(tmp_path, AWKWARD / "de.csv").rows("items")
    assert [(row["correct"], row["s"]) for row in rows] == [("1", "0.1"), ("0", "0.9")]


def test_labels_and_row_numbers_are_named_and_not_ranked(tmp_path):
    report = Report(tmp_path, AWKWARD / "leak.csv")
    assert {row["score"] for row in report.rows("metrics")} == {
        "answers",
        "length",
        "s",
        "combined",
    }
    for text in (
        "is_correct in leak.csv equals the label",
        "wrong in leak.csv equals",
        "question_id in leak.csv only numbers",
    ):
        assert text in report.text


@pytest.mark.slow
def test_pooled_tasks_are_named_and_can_be_told_apart(tmp_path):
    text = Report(tmp_path, AWKWARD / "dataset.csv").text
    assert "pooled" in text
    assert "--column task=dataset" in text
    report = Report(tmp_path, AWKWARD / "dataset.csv", "--column", "task=dataset")
    for task, rows in pd.read_csv(AWKWARD / "dataset.csv").groupby("dataset"):
        auroc = report.number("metrics", task=task, score="s", metric="auroc")
        assert auroc == pytest.approx(roc_auc_score(1 - rows.correct, rows.s))
        assert auroc < 0.55
    assert "pooled" not in report.text


def test_bins_that_collapse_are_not_passed_off_as_a_control(tmp_path):
    text = Report(tmp_path, AWKWARD / "ties92.csv").text
    assert "collapse to one bin. auroc_lc therefore controls nothing" in text
    assert "| 1 of 1 |" in text
    assert "Under length control" not in text


def test_the_drop_is_taken_on_the_items_that_both_figures_cover(tmp_path):
    report, rows = Report(tmp_path, AWKWARD / "drop.csv"), pd.read_csv(AWKWARD / "drop.csv")
    wrong, long = 1 - rows.correct, rows.length > 200
    controlled = length_controlled(wrong, rows.s, rows.length)
    raw, lc, drop = (
        report.rows("averages", score="s", metric=f"auroc{end}")[0] for end in ("", "_lc", "_drop")
    )
    assert float(raw["value"]) == pytest.approx(roc_auc_score(wrong, rows.s))
    assert float(drop["value"]) == pytest.approx(
        roc_auc_score(wrong[long], rows.s[long]) - controlled
    )
    assert float(drop["low"]) < float(drop["value"]) == pytest.approx(0.005, abs=0.003)
    assert float(lc["value"]) == pytest.approx(controlled)
    assert lc["n"] == "1000"
    assert lc["n_in_bins"] == "800"
    assert "Items in its bins" in report.text


@pytest.mark.slow
def test_columns_are_mapped_and_confidences_negated(tmp_path):
    columns = make_columns([("m", "t", 41)])
    expected = Report(tmp_path / "a", write_table(tmp_path / "a.csv", columns)).rows("items")
    table = pd.DataFrame(columns).rename(columns={"correct": "Is OK", "length": "n_tokens"})
    path = tmp_path / "b.xlsx"
    table.assign(good=-table.good, length="long", error="none").to_excel(path)
    words = ["--column", "correct=is ok", "--column=length=N_tokens", "--confidence", "Good"]
    assert Report(tmp_path / "b", path, *words).rows("items") == expected
    for more, message in (
        (["--confidence", "god"], "Choose from: good, noise"),
        (["--column", "seed=run"], "names 'run'"),
        (["--column", "length"], "our name and then yours"),
    ):
        with pytest.raises(UspaceError, match=message):
            Report(tmp_path / "b", path, *words, *more)


def test_whole_number_scores_are_still_ranked(tmp_path):
    columns = make_columns([("m", "t", 41)])
    columns |= {
        "rank": columns["good"].argsort().argsort(),
        "flag": (columns["good"] > 1).astype(int),
    }
    report = Report(tmp_path / "a", write_table(tmp_path / "a.csv", columns))
    assert np.isfinite(
        [report.number("metrics", score=s, metric="auroc") for s in ("rank", "flag")]
    ).all()
