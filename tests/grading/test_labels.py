"""The judge, a person's labels, and what the report makes of several rules."""

import csv
import json
from dataclasses import replace

import numpy as np
import openpyxl
import pytest
from driving import evaluate
from made_runs import Report, make_cell, make_run, make_trace, write_table
from scores.test_baselines_judges import NLI_LABELS, save_judge
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, grade
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.grading import judge
from lm_eval_uspace.grading import model_judges as judges
from lm_eval_uspace.grading.judge_protocol import JudgeQuery

pytestmark = pytest.mark.slow

AWKWARD = ["=1+1", "007", "2.50", "true", 'Łódź; "Oman"\r\n\tor 東京 🙂', "'quoted", "x" * 40_000]


class Scripted:
    """Stands in for the model: to it, Muscat means Oman and nothing else does."""

    name = "scripted@1"

    def __init__(self):
        self.seen, self.fails_on, self.stops_after = [], None, None

    def __call__(self, queries):
        if self.stops_after is not None and len(self.seen) >= self.stops_after:
            raise KeyboardInterrupt
        if any(doubt.answer == self.fails_on for doubt in queries):
            raise RuntimeError("out of memory")
        self.seen += queries
        return [("Muscat" in doubt.answer, "as scripted") for doubt in queries]


@pytest.fixture
def scripted(monkeypatch):
    model = Scripted()
    monkeypatch.setattr(judges, "open_judge", lambda name: model)
    return model


@pytest.fixture
def cell(tmp_path):
    return make_cell(make_run(tmp_path / "runs"), 90, truncated=3)


def answer(cell, texts, **item):
    """Gives these answers to the items q10, q11, ..."""
    for number, text in enumerate(texts, 10):
        trace = make_trace(np.random.default_rng(number), f"q{number}", wrong=False, answer=text)
        cell.write(replace(trace, item=replace(trace.item, **item)))


def uspace_grade(tmp_path, *words):
    return main(["grade", str(tmp_path / "runs"), *map(str, words)])


def report(tmp_path, *words):
    return Report(tmp_path / "out", tmp_path / "runs", *words)


def answers(tmp_path):
    with (report(tmp_path).out / "answers.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def save(path, rows, encoding="utf-8", delimiter=","):
    with path.open("w", newline="", encoding=encoding, errors="replace") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=delimiter)
        writer.writeheader()
        writer.writerows(rows)
    return path


def verdicts(made):
    return {row["id"]: row["correct"] for row in made.rows("items")}


@pytest.mark.parametrize("form", ["semicolons", "windows", "utf-16", "xlsx"])
def test_turning_every_verdict_turns_the_report_and_touches_no_trace(tmp_path, cell, form):
    answer(cell, AWKWARD)
    traces = {path: path.read_bytes() for path in cell.path.glob("*.safetensors")}
    before = report(tmp_path)
    auroc = before.number("metrics", score="ulens", metric="auroc")
    turn = {"1": "0", "0": "1", "": ""}
    expected = {id_: turn[correct] for id_, correct in verdicts(before).items()}
    retyped = {"007": "7", "2.50": "2,5", "true": "WAHR"}
    words = {"1": "FALSCH", "0": "WAHR", "": ""}
    rows = [
        row
        | {"correct": words[row["correct"]], "answer": retyped.get(row["answer"], row["answer"])}
        for row in answers(tmp_path)[::-1]
    ]
    path = tmp_path / "mine"
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in [list(rows[0]), *(list(row.values()) for row in rows)]:
            book.active.append(row)
        book.save(path)
    else:
        ways = {
            "semicolons": ("utf-8", ";"),
            "windows": ("cp1252", ";"),
            "utf-16": ("utf-16", "\t"),
        }
        save(path, rows, *ways[form])
    assert (
        uspace_grade(tmp_path, "--labels", path, *["--encoding=cp1252"] * (form == "windows")) == 0
    )
    after = report(tmp_path, "--grading", "labels")
    assert verdicts(after) == expected
    assert after.number("metrics", score="ulens", metric="auroc") == pytest.approx(1 - auroc)
    assert after.number("rules", rule="paper", score="ulens", metric="auroc") == auroc
    assert "87 of 90 answers have a person's label, and 87 of those labels disagree" in after.text
    assert traces == {path: path.read_bytes() for path in traces}


def test_a_partial_file_overrides_only_its_rows_and_only_while_the_answer_stands(tmp_path, cell):
    answer(cell, ["It is Oman.", "It is Rome.", "It is Oman."])
    before = verdicts(report(tmp_path))
    labels = {"id": ["q10", "q11", "q11", "q12", "q0"], "correct": ["no", "yes", "1", "", "1"]}
    assert uspace_grade(tmp_path, "--labels", write_table(tmp_path / "l.csv", labels)) == 0
    assert verdicts(report(tmp_path, "--grading", "paper")) == before
    after = report(tmp_path)
    assert verdicts(after) == before | {"q10": "0", "q11": "1"}
    assert "2 of 90 answers have a person's label" in after.text
    answer(cell, ["Surely Oman."])
    assert verdicts(report(tmp_path, "--grading", "labels")) == before | {"q11": "1"}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"id": "q999"}, "no answer here has the id 'q999'"),
        ({"seed": "7"}, "there is no seed '7'"),
        ({"model": "other"}, "there is no model 'other'"),
        ({"answer": "It is Bern."}, "the answer of 'q10' has changed"),
        ({"answer": "京都"}, "the answer of 'q10' has changed"),
        ({"question": "Why?"}, "the question of 'q10' has changed"),
        ({"correct": "1"}, "line 2 gives the same answer the opposite label"),
        ({"correct": "maybe"}, "'maybe' in 'correct' is neither"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_stored(tmp_path, cell, capsys, change, complaint):
    answer(cell, ["東京"])
    (row,) = [row for row in answers(tmp_path) if row["id"] == "q10"]
    assert uspace_grade(tmp_path, "--labels", save(tmp_path / "l.csv", [row, row | change])) == 1
    assert f"line 3: {complaint}" in capsys.readouterr().err
    with pytest.raises(UspaceError, match="uspace grade FOLDER --labels FILE"):
        report(tmp_path, "--grading", "labels")


def test_an_id_alone_is_refused_where_it_fits_several_answers(tmp_path, cell, capsys):
    make_cell(make_run(tmp_path / "runs"), 20, seed=42)
    labels = write_table(tmp_path / "l.csv", {"id": ["q10"], "correct": [1]})
    assert uspace_grade(tmp_path, "--labels", labels) == 1
    assert "line 2: the id 'q10' fits 2 answers" in capsys.readouterr().err


def test_a_new_report_keeps_an_edited_answers_file(tmp_path, cell):
    path = save(tmp_path / "out/answers.csv", answers(tmp_path)[:5])
    edited = path.read_bytes()
    for _ in range(2):
        report(tmp_path)
    assert [copy.read_bytes() for copy in path.parent.glob("answers-edited-*")] == [edited]


def test_questions_without_golds_are_run_and_labelled_afterwards(tmp_path, thinker):
    file = write_table(tmp_path / "q.csv", {"question": [f"Who is {n}, then?" for n in range(30)]})
    options = {"metadata": {"file": str(file)}, "gen_kwargs": {"max_gen_toks": 300}}
    results = evaluate(thinker, tmp_path / "runs", tasks=["uspace_custom"], **options)
    assert np.isnan(results["results"]["uspace_custom"]["acc_all,answers"])
    assert "no reference answer and no verdict" in report(tmp_path).text
    rows = [row | {"correct": int(row["id"]) % 2} for row in answers(tmp_path)]
    assert uspace_grade(tmp_path, "--labels", save(tmp_path / "l.csv", rows)) == 0
    made = report(tmp_path, "--grading", "labels")
    scored = made.rows("items", status="scored")
    wrong, values = zip(*((int(r["id"]) % 2 == 0, float(r["msp"])) for r in scored), strict=True)
    auroc = made.number("metrics", score="msp", metric="auroc")
    assert auroc == pytest.approx(roc_auc_score(wrong, values))
    options["metadata"]["grading"] = "labels"
    results = evaluate(thinker, tmp_path / "runs", tasks=["uspace_custom"], **options)
    assert results["results"]["uspace_custom"]["auroc,msp"] == pytest.approx(auroc)


def test_a_column_that_may_hold_the_golds_is_not_passed_over(tmp_path):
    file = write_table(tmp_path / "q.csv", {"question": ["Who?"], "solution": ["Ada"]})
    with pytest.raises(UspaceError, match="no column named 'answer'.*add an empty column"):
        load_items("custom", file=file)


def test_the_judge_reads_only_doubtful_answers_and_never_the_thinking(tmp_path, cell, scripted):
    answer(cell, ["The land of Muscat.", "It is either Oman or Yemen."])
    before = verdicts(report(tmp_path))
    with pytest.raises(UspaceError, match="uspace grade FOLDER --rule judge"):
        report(tmp_path, "--grading", "judge")
    assert uspace_grade(tmp_path, "--rule", "judge") == 0
    asked = {"It is Rome.", "The land of Muscat.", "It is either Oman or Yemen."}
    assert {doubt.answer for doubt in scripted.seen} == asked
    made = report(tmp_path, "--grading", "judge")
    assert verdicts(made) == before | {"q10": "1", "q11": "0"}
    assert "model-labelled, by scripted@1 (87 answers)" in made.text
    disputes = [
        (row["id"], row["verdict"], row["reason"]) for row in made.rows("disputes", rule="judge")
    ]
    assert disputes == [("q10", "1", "as scripted"), ("q11", "0", "as scripted")]
    assert "| paper | judge | 87 | 97.7 | 1 | 1 | 0 |" in made.text
    assert "Graded by paper" in made.text


def test_the_judge_resumes_and_a_failure_is_no_verdict(tmp_path, cell, scripted):
    answer(cell, ["The land of Muscat."])
    doubtful = list(verdicts(report(tmp_path)).values()).count("0")
    scripted.stops_after, scripted.fails_on = 1, "The land of Muscat."
    assert uspace_grade(tmp_path, "--rule", "judge") == 130
    scripted.stops_after = None
    assert uspace_grade(tmp_path, "--rule", "judge") == 1
    made = report(tmp_path, "--grading", "judge")
    assert [row["id"] for row in made.rows("items", status="ungraded")] == ["q10"]
    assert np.isnan(made.number("metrics", metric="acc_all"))
    assert "the judge has given no verdict on 1 answer" in made.text
    scripted.fails_on = None
    assert uspace_grade(tmp_path, "--rule", "judge") == 0
    assert len({doubt.question for doubt in scripted.seen}) == doubtful
    scripted.seen.clear()
    assert uspace_grade(tmp_path, "--rule", "judge") == 0
    assert scripted.seen == []
    scripted.name = "another@2"
    assert uspace_grade(tmp_path, "--rule", "judge") == 0
    assert len(scripted.seen) == doubtful


def test_the_report_warns_of_echoes(tmp_path, cell):
    assert "are echoes" not in report(tmp_path).text
    item = {"question": "Which land is the Sultanate?", "aliases": ("sultanate",)}
    answer(cell, ["The Sultanate is Rome."] * 9, **item)
    made = report(tmp_path)
    accepted = list(verdicts(made).values()).count("1")
    assert f"9 of the {accepted} answers that the paper rule accepts" in made.text


def test_lm_eval_grades_by_the_judge_and_stores_its_verdicts(tmp_path, thinker, scripted):
    options = {"metadata": {"grading": "judge"}, "gen_kwargs": {"max_gen_toks": 300}, "limit": 12}
    evaluate(thinker, tmp_path / "runs", **options)
    asked = len(scripted.seen)
    records = [json.loads(path.read_text()) for path in tmp_path.rglob("verdicts/judge/*.json")]
    assert sum(record["reason"] == "as scripted" for record in records) == asked > 0
    assert "graded by the judge rule, as the runs recorded" in report(tmp_path).text
    assert len(scripted.seen) == asked


def test_a_named_entailment_model_gives_its_own_probability(tmp_path):
    alone = save_judge(tmp_path, NLI_LABELS)
    for text in ("Rome", "Bern or so", "No idea"):
        verdict = grade(
            "triviaqa", text, gold="Oslo", question="Where?", rule="judge", judge=str(tmp_path)
        )
        claims = judges.claims(JudgeQuery("Where?", text, {}), "Oslo")
        chance = alone(*claims).logits.softmax(-1)[0, 1].item()
        assert verdict.correct == (chance >= judges.LEAST_ENTAILED_SYNONYM)
        assert f"entailed {chance:.3f}" in verdict.reason


def test_a_chat_model_that_says_neither_yes_nor_no_gives_no_verdict(thinker, monkeypatch):
    arguments = {"gold": "Oslo", "question": "Where?", "rule": "judge", "judge": str(thinker)}
    verdict = grade("triviaqa", "Rome", **arguments)
    assert verdict.correct is None
    assert verdict.problem == judge.JUDGE_FAILED
    assert verdict.reason.startswith("the judge replied")
    for reply, correct in {"**Yes**.": True, "No, it": False, "Nothing": None}.items():
        monkeypatch.setattr(judges.ChatJudge, "reply", lambda *_, reply=reply: reply)
        assert grade("triviaqa", "Rome", **arguments).correct is correct


def test_answers_that_await_the_judge_allow_no_verdict_and_no_gate(
    tmp_path, cell, scripted, capsys
):
    assert uspace_grade(tmp_path, "--rule", "judge") == 0
    answer(cell, ["A late answer."] * 9)
    made = report(tmp_path, "--grading", "judge")
    (row,) = made.rows("metrics", metric="acc")
    right = list(verdicts(made).values()).count("1")
    bounds = float(row["low"]), float(row["high"])
    assert row["value"] == ""
    assert bounds == pytest.approx((right / 87, (right + 9) / 87))
    assert {row["verdict"] for row in made.rows("comparisons")} == {"undefined"}
    words = ["calibrate", str(tmp_path / "runs"), "--risk", "0.5", "--out", str(tmp_path / "g")]
    assert main([*words, "--grading", "judge"]) == 1
    assert "9 of 90 answers lack the judge's verdict" in capsys.readouterr().err
    assert main(words) == 0


def test_a_file_without_reported_is_not_read_against_the_wrong_rule(tmp_path, cell, capsys):
    answer(cell, ["It is Romania."] * 9)
    rows = report(tmp_path, "--grading", "careful").rows("answers")
    for row in rows:
        del row["reported"]
        row["correct"] = "1" if row["id"] in ("q10", "q11") else row["correct"]
    labels = save(tmp_path / "old.csv", rows)
    assert uspace_grade(tmp_path, "--labels", labels) == 1
    assert "agrees better with careful" in capsys.readouterr().err
    assert uspace_grade(tmp_path, "--labels", labels, "--grading", "careful") == 0
    assert "Stored 2 labels" in capsys.readouterr().out
