"""Built-in lm-eval tasks' results beside ours. The files have lm-eval 0.4.13's layout."""

import json

import pytest
from made_runs import Report, make_cell, make_run

from lm_eval_uspace import UspaceError
from lm_eval_uspace.analysis.read.leaderboard import read_leaderboard
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, ItemSet
from lm_eval_uspace.store.run import Run, run_path
from lm_eval_uspace.store.settings import TEXT_IMPORT, RunSettings

DATE = "2026-01-02T03-04-05.678901"
KEYS = {"triviaqa": "exact_match,remove_whitespace", "leaderboard_mmlu_pro": "acc,none"}


def write_stock(root, tasks, *, model="made/model", samples=True):
    """`tasks` gives each task's (question id, verdict) in the order of its documents."""
    folder = root / model.replace("/", "__")
    folder.mkdir(parents=True)
    data = {"results": {}, "n-samples": {}, "n-shot": {}, "configs": {}, "model_name": model}
    for task, rows in tasks.items():
        key = KEYS.get(task, "exact_match,custom-extract")
        data["results"][task] = {key: sum(right for _, right in rows) / len(rows)}
        data["n-samples"][task] = {"original": 9999, "effective": len(rows)}
        data["n-shot"][task], data["configs"][task] = 5, {"generation_kwargs": {"do_sample": False}}
        metric, filter_ = key.split(",")
        lines = [
            json.dumps({"doc_id": i, "doc": {"question_id": id_}, "filter": filter_, metric: right})
            for i, (id_, right) in enumerate(rows)
        ]
        if samples:
            (folder / f"samples_{task}_{DATE}.jsonl").write_text("\n".join(lines[::-1]))
    (folder / f"results_{DATE}.json").write_text(json.dumps(data))
    return root


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    make_cell(make_run(folder), 40, truncated=5)
    return folder


def test_logged_samples_are_compared_on_shared_items_with_unscored_ones_wrong(runs, tmp_path):
    rows = [*((f"q{i}", float(i < 5)) for i in range(20)), ("q0", 0.0), *[("other", 1.0)] * 4]
    stock = write_stock(tmp_path / "stock", {"triviaqa": rows})
    report = Report(tmp_path / "out", runs, "--leaderboard", stock)
    our_accuracy = 5 * sum(report.rows("items", id=f"q{i}")[0]["correct"] == "1" for i in range(20))
    assert "| triviaqa | all that each ran | 36.0 |" in report.text
    (line,) = [line for line in report.text.splitlines() if "20 shared" in line]
    figures = [cell.split()[0] for cell in line.split("|")[4:8]]
    assert figures == ["25.0", f"{our_accuracy:.1f}", "n/a", f"{our_accuracy - 25:+.1f}"]
    for difference in ("| Shots | 5 | 0 |", "must equal an alias", "5 of 40 unscored"):
        assert difference in report.text


def test_without_samples_or_for_another_model_the_report_says_so(runs, tmp_path):
    tasks = {"triviaqa": [("q1", 1.0)], "leaderboard_mmlu_pro": [(70, 0.0)]}
    stock = write_stock(tmp_path / "stock", tasks, model="else/other", samples=False)
    text = Report(tmp_path / "out", runs, "--leaderboard", stock).text
    assert "ANOTHER MODEL, else/other" in text
    assert "run it with --log_samples" in text
    assert "leaderboard_mmlu_pro at 0.0% for else/other. This report has no run" in text


def our_entries(folder):
    """Return the column "Ours" of the table "What differs", by aspect, for the runs in a folder."""
    stock = write_stock(folder / "stock", {"triviaqa": [("q1", 1.0)]})
    text = Report(folder / "out", folder / "runs", "--leaderboard", stock).text
    table = text.split("What differs")[1].split("| Exclusions")[0]
    rows = [line.split("|") for line in table.splitlines() if line.startswith("|")]
    return {row[1].strip(): row[3].strip() for row in rows}


def run_with(folder, **stored_settings):
    settings = RunSettings.from_json(stored_settings)
    path = run_path(folder / "runs", "made/model", settings)
    return Run.create(path, model="made/model", settings=settings, basis=None, provenance={})


@pytest.mark.parametrize(
    ("task", "source", "wording", "shots", "prompt"),
    [
        ("uspace_triviaqa", "made up", "", "0", "the paper's"),
        ("uspace_triviaqa", "made up", "Say: {question}", "0", "your own wording"),
        ("triviaqa", f"{BUILTIN_TASK_PREFIX}triviaqa, 12-shot", "", "12", "lm-eval's"),
        ("triviaqa", f"{BUILTIN_TASK_PREFIX}triviaqa, from its logged samples", "",
         "not recorded", "lm-eval's"),
    ],
)  # fmt: skip
def test_our_shots_and_prompt_are_those_of_the_run(task, source, wording, shots, prompt, tmp_path):
    items = ItemSet(source, 20, 0, "ids", "content", is_paper=False, wording=wording)
    make_cell(make_run(tmp_path / "runs"), 20, task=task, items=items)
    entries = our_entries(tmp_path)
    assert entries["Shots"] == shots
    assert entries["Prompt"] == prompt


def test_imported_answers_are_not_said_to_have_the_papers_prompt(tmp_path):
    engine = {"name": "import", "of": TEXT_IMPORT, "model": "made/model"}
    make_cell(run_with(tmp_path, engine=engine), 20)
    entries = our_entries(tmp_path)
    assert entries["Shots"] == "not recorded"
    assert entries["Prompt"] == "that of the imported answers"


def test_a_system_instruction_is_named_beside_the_prompt(tmp_path):
    make_cell(run_with(tmp_path, prompt={"format": "user", "system": "Be brief."}), 20)
    assert our_entries(tmp_path)["Prompt"] == "the paper's, with a system instruction"


def test_mmlu_pro_subjects_are_weighted_by_size(tmp_path):
    tasks = {"mmlu_pro_law": [(1, 1.0), (2, 1.0), (3, 0.0)], "mmlu_pro_math": [(4, 0.0)]}
    (result,) = read_leaderboard(write_stock(tmp_path, tasks))
    assert result.task.name == "mmlu_pro"
    assert result.accuracy == 0.5
    assert result.n == 4
    assert result.right == {"1": 1, "2": 1, "3": 0, "4": 0}


TWO_SAMPLES = "\n".join(
    json.dumps(
        {"doc_id": i, "doc": {"question_id": i}, "filter": "remove_whitespace", "exact_match": 1}
    )
    for i in range(2)
)


@pytest.mark.parametrize(
    ("pattern", "text", "message"),
    [
        ("results*", "{", "Cannot read .* as the results"),
        ("results*", '{"results": {"gsm8k": {}}}', "holds no lm-eval results for triviaqa"),
        ("samples*", "", "Cannot read the samples.*it is empty"),
        ("samples*", TWO_SAMPLES, "holds 2 items, where results.* counts 1"),
        ("samples*", '{"doc', "Cannot read the samples"),
    ],
)
def test_faulty_stock_results_are_refused(tmp_path, pattern, text, message):
    write_stock(tmp_path, {"triviaqa": [("q1", 1.0)]})
    next(tmp_path.rglob(pattern)).write_text(text)
    with pytest.raises(UspaceError, match=message):
        read_leaderboard(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({}, "not recorded"), ({"request": {"generation.temperature": 0.7}}, "temperature=0.7")],
)
def test_a_run_without_generation_settings_has_no_blank_entry(settings, expected, tmp_path):
    make_cell(run_with(tmp_path, **settings), 20)
    assert our_entries(tmp_path)["Generation"] == expected
