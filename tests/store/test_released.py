"""What earlier releases stored still opens, resumes and gives the numbers that it gave then.

Release 0.2.0 wrote tests/fixtures/format-2, and release 0.3.0 wrote tests/fixtures/format-3.
tests/released.py lists the commands that they ran, and each expected.json holds their results.
Never write the fixtures again with newer code. Only the public interface is used here, so that
these tests outlive any change of the internals.
"""

import csv
import io
import json
import math
import re
import shutil
import sys
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from made_runs import Report
from released import ADD_BASELINES, FORMAT_2, FORMAT_3, RELEASES, run_command
from safetensors.numpy import load_file

from lm_eval_uspace import load_gate, load_model, load_runs, score

pytestmark = pytest.mark.slow

# In format-3, the run folders that were asked to "Be wrong." and were not labelled. Each has a
# labelled sibling that was asked to "Be right." and gave the same answers.
UNLABELLED_SIBLING = {
    "instructions": "thinker-dcd6071cf48f",
    "instructions-no-references": "m-4f70588861ac",
    "instructions-labelled-later": "m-4f70588861ac",
}
# For each release, its run of questions.csv on local weights, and a gate for that run's settings.
LOCAL_RUN = {"format-2": "own", "format-3": "local"}
LOCAL_GATE = {"format-2": "gate-of-run.json", "format-3": "gate-of-local.json"}
OTHER_SETTINGS = "it was made under other settings: "
# Patterns for settings in a released gate's reason, each with the name that users know it by.
USERS_NAMES = {
    r"generation\.temperature": "temperature",
    r"generation\.top_p": "top_p",
    r"generation\.top_k": "top_k",
    r"generation\.think_budget": "think_budget",
    r"generation\.stop_strings": "until",
    r"prompt\.system": "system",
    r"prompt\.format": "prompt_format",
    r"engine\.steer": "steer",
    r"basis\.source": "lens",
    "dtype": "dtype",
    "earlier turns": "earlier turns",
    "repetition_penalty|further fields": "repetition_penalty",
}


def for_releases(*releases):
    """Run a test once for each of these releases."""
    names = [release.name for release in releases]
    return pytest.mark.parametrize("release", releases, ids=names, indirect=True)


def for_each(argument, values_of):
    """Run a test for every release, with each of `values_of(release)` as `argument`."""
    cases = []
    for release in RELEASES:
        for value in sorted(values_of(release)):
            cases.append(pytest.param(release, value, id=f"{release.name}-{value}"))
    return pytest.mark.parametrize(("release", argument), cases, indirect=["release"])


def resumed_runs(release):
    return release.commands.keys() - release.not_resumed


@pytest.fixture(scope="module")
def working_folder(tmp_path_factory):
    """A function that gives a release's working folder, which is unpacked only once."""

    @cache
    def unpack(name):
        folder = tmp_path_factory.mktemp(name)
        (release,) = [release for release in RELEASES if release.name == name]
        release.unpack(folder)
        return folder

    return unpack


@pytest.fixture
def release(request, working_folder, monkeypatch):
    """Enter the release's working folder, with fresh copies of its runs and a stand-in for vLLM."""
    folder = working_folder(request.param.name)
    shutil.rmtree(folder / "runs", ignore_errors=True)
    shutil.copytree(request.param.folder / "runs", folder / "runs")
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder / "stand-in")
    real_vllm = sys.modules.pop("vllm", None)
    yield request.param
    sys.modules.pop("vllm", None)
    if real_vllm:
        sys.modules["vllm"] = real_vllm


@pytest.fixture
def forward_passes(tmp_path, monkeypatch):
    """The torch modules that have run. The cache is empty, so a new fit of the lens shows too."""
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path))
    modules = []

    def record(module, _inputs, _output):
        modules.append(module)

    with torch.nn.modules.module.register_module_forward_hook(record):
        yield modules


def read_csv(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def stored_bytes():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def fingerprints(run_dir):
    return {run.path.name: run.fingerprint for run in load_runs(run_dir)}


def expected_fingerprints(release, run_name):
    runs = release.expected_runs(run_name)
    return {folder: run["names"]["fingerprint"] for folder, run in runs.items()}


def report(path, grading="default"):
    flags = [] if grading == "default" else ["--grading", grading]
    return Report(Path("report"), path, *flags)


def reported_verdicts(path, grading="default"):
    return {row["id"]: row["correct"] for row in report(path, grading).rows("items")}


def given_labels(run_name):
    return {row["id"]: row["correct"] for row in read_csv(f"labels/{run_name}.csv")}


def label_history(path):
    with redirect_stdout(io.StringIO()) as output:
        run_command("uspace grade {run_dir} --history", path)
    return list(csv.DictReader(io.StringIO(output.getvalue())))


def parse_cell(text):
    try:
        return float(text)
    except ValueError:
        return text


def roughly(value):
    return pytest.approx(value, rel=1e-5, abs=1e-7) if isinstance(value, float) else value


def assert_includes(actual, expected):
    """Check that `actual` has every entry of `expected`, short of rounding. It may have more."""
    shared = {key: actual[key] for key in expected if key in actual}
    assert shared == {key: roughly(value) for key, value in expected.items()}


def assert_same_report(path, grading, expected):
    """Check a report's items and metrics. It may have new columns and metrics, or new intervals."""
    actual = report(path, grading)
    items = {row["id"]: row for row in actual.rows("items")}
    assert items.keys() == expected["items"].keys()
    for item_id, values in expected["items"].items():
        row = {column: parse_cell(text) for column, text in items[item_id].items()}
        expected_row = dict(zip(expected["columns"], values, strict=True))
        if "conversations" in Path(path).parts:
            # Release 0.3 took these for one question. A test below has the right count.
            del expected_row["question"]
        assert_includes(row, expected_row)

    metrics = {}
    for row in actual.rows("metrics"):
        metrics.setdefault(row["score"], {})[row["metric"]] = parse_cell(row["value"])
    for score_name, expected_metrics in expected["metrics"].items():
        assert_includes(metrics[score_name], expected_metrics)


def assert_same_reports(release, run_name):
    for folder, expected in release.expected_runs(run_name).items():
        if folder == UNLABELLED_SIBLING.get(run_name):
            continue  # Its verdicts have a test of their own.
        for grading, expected_report in expected["reports"].items():
            assert_same_report(f"runs/{run_name}/{folder}", grading, expected_report)


# Run folders


@for_each("run_name", lambda release: release.commands)
def test_a_folder_gives_the_same_numbers_and_reading_changes_no_byte(release, run_name):
    before = stored_bytes()

    assert fingerprints(f"runs/{run_name}") == expected_fingerprints(release, run_name)
    assert_same_reports(release, run_name)
    for run in load_runs(f"runs/{run_name}"):
        expected_scores = release.expected_runs(run_name)[run.path.name]["scores"]
        scores = {trace.item_id: score(trace) for trace in run.traces()}
        assert scores.keys() == expected_scores.keys()
        for item_id, expected in expected_scores.items():
            assert_includes(scores[item_id], expected)

    assert stored_bytes() == before


@for_each("run_name", resumed_runs)
def test_the_same_command_finds_its_work_done(release, run_name, forward_passes):
    before = stored_bytes()
    commands = release.commands[run_name]

    for command in commands:
        requests = run_command(command, f"runs/{run_name}")
        assert not requests

    assert not forward_passes
    assert fingerprints(f"runs/{run_name}") == expected_fingerprints(release, run_name)
    if commands[0].startswith("uspace import"):
        assert stored_bytes() == before
    assert_same_reports(release, run_name)


@for_each("run_name", lambda release: resumed_runs(release) - release.renamed)
def test_the_same_command_gives_a_new_run_the_same_fingerprint(release, run_name, tmp_path):
    for command in release.commands[run_name]:
        run_command(command, tmp_path)

    assert fingerprints(tmp_path) == expected_fingerprints(release, run_name)


@for_releases(FORMAT_3)
def test_imported_conversations_that_end_alike_are_different_questions(release):
    (run,) = load_runs("runs/conversations")
    items = [trace.item for trace in run.traces()]

    assert len({item.question for item in items}) == 1
    assert len({item.identity for item in items}) == len(items) == 6


# Added scores, studies and the basis


@for_releases(*RELEASES)
def test_a_dry_run_counts_the_added_baselines_as_done(release, capsys):
    before = stored_bytes()

    run_command(f"{ADD_BASELINES} --dry_run", f"runs/{LOCAL_RUN[release.name]}")

    done_and_to_do = re.findall(r"(\d+) items done, (\d+) to", capsys.readouterr().out)
    assert done_and_to_do == [("4", "0"), ("4", "0")]
    assert stored_bytes() == before


@for_each("run_name", lambda release: release.later_commands)
def test_scoring_studying_and_grading_again_changes_no_result(release, run_name, forward_passes):
    # A user's score is added last, since a padding study after that would replay to include it.
    for command in sorted(release.later_commands[run_name], key=lambda text: "mine.py" in text):
        run_command(command, f"runs/{run_name}")
        if "--rule judge" in command:
            # Today's judge has a newer version than the stored verdicts, so it reads them once.
            forward_passes.clear()
            run_command(command, f"runs/{run_name}")
        assert not forward_passes, command

    assert_same_reports(release, run_name)


@for_releases(FORMAT_3)
def test_a_users_score_that_is_added_again_joins_the_padding_study(release):
    for command in release.later_commands["local"]:
        if "mine.py" in command or "padding" in command:
            run_command(command, "runs/local")

    local_report = report("runs/local")
    assert local_report.rows("padding", score="late_entropy")
    for expected in release.expected["studies"]["padding"]:
        where = {"score": expected["score"], "tokens": f"{expected['tokens']:g}"}
        assert local_report.number("padding", **where) == pytest.approx(expected["value"])


@for_releases(FORMAT_3)
@pytest.mark.parametrize("study", ["padding", "layers"])
def test_a_study_gives_the_same_numbers(release, study):
    local_report = report("runs/local")

    for expected in release.expected["studies"][study]:
        where = {key: expected[key] for key in ("score", "metric") if key in expected}
        position = "tokens" if study == "padding" else "block"
        where[position] = f"{expected[position]:g}"
        assert local_report.number(study, **where) == pytest.approx(expected["value"])


@for_releases(FORMAT_2)
def test_the_basis_loads_without_a_fit(release, forward_passes):
    model = load_model("thinker", lens="basis.safetensors")

    np.testing.assert_array_equal(model.basis, load_file("basis.safetensors")["basis"])
    np.testing.assert_array_equal(model.basis, load_runs("runs/own")[0].basis)
    assert not forward_passes

    reply = model.ask("Where?", max_gen_toks=60)
    assert math.isfinite(reply.scores["ulens"])
    assert forward_passes


# Labels. Those of format-2 are checked with its reports, because its label files were not kept.


@for_releases(FORMAT_3)
@pytest.mark.parametrize("run_name", sorted(path.stem for path in FORMAT_3.folder.glob("labels/*")))
def test_every_stored_label_is_still_found(release, run_name):
    """In "siblings" that includes the run with the larger budget, which was never labelled."""
    for folder in release.expected_runs(run_name):
        if folder != UNLABELLED_SIBLING.get(run_name):
            assert_includes(reported_verdicts(f"runs/{run_name}/{folder}"), given_labels(run_name))


@for_releases(FORMAT_3)
@pytest.mark.parametrize("run_name", UNLABELLED_SIBLING)
def test_a_label_does_not_hold_under_another_system_instruction(release, run_name):
    """Release 0.3 counted these labels there, and in two of the cases had copied them there."""
    folder = f"runs/{run_name}/{UNLABELLED_SIBLING[run_name]}"

    assert reported_verdicts(folder) == reported_verdicts(folder, "careful")
    assert not label_history(folder)


@for_releases(FORMAT_3)
def test_a_stored_label_follows_its_answer_into_a_new_run(release):
    command = release.commands["siblings"][0].replace("max_gen_toks=10", "max_gen_toks=30")

    run_command(command, "runs/siblings")

    (new_folder,) = fingerprints("runs/siblings").keys() - release.expected_runs("siblings").keys()
    assert_includes(reported_verdicts(f"runs/siblings/{new_folder}"), given_labels("siblings"))


@for_releases(FORMAT_2)
def test_a_released_answers_csv_still_takes_a_label(release):
    rows = read_csv("answers.csv")
    wrong_row = next(row for row in rows if row["correct"] == "0")
    wrong_row["correct"] = "1"
    with Path("edited.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, fieldnames=rows[0])
        writer.writeheader()
        writer.writerows(rows)

    run_command("uspace grade {run_dir} --labels edited.csv", "runs/lens-off")

    edited_verdicts = {row["id"]: row["correct"] for row in rows}
    assert reported_verdicts("runs/lens-off", "labels") == edited_verdicts


# Gates


def gate_cases(release, gate_file):
    """Yield a name, an input of the gate, and the release's decision on it.

    A decision is a list: the probability, whether the gate defers and, from format-3 on, why.
    """
    for scores, *decision in release.expected["gates"][gate_file]:
        yield str(scores), scores, decision

    on_runs = release.expected.get("gates_on_runs", {}).get(gate_file, {})
    for folder, decisions in on_runs.items():
        (run,) = load_runs(f"runs/{folder}")
        traces = {trace.item_id: trace for trace in run.traces()}
        for item_id, decision in decisions.items():
            yield f"{item_id} in {folder}", traces[item_id], decision

    batch = [json.loads(line) for line in Path("completions.jsonl").read_text().splitlines()]
    completions = {row["custom_id"]: row["response"]["body"] for row in batch}
    on_completions = release.expected.get("gates_on_completions", {}).get(gate_file, {})
    for item_id, decision in on_completions.items():
        yield f"the completion for {item_id}", completions[item_id], decision


@for_each("gate_file", lambda release: release.expected["gates"])
def test_a_gate_decides_as_before(release, gate_file):
    gate = load_gate(gate_file)

    for name, answer, (probability, defers, *_) in gate_cases(release, gate_file):
        expected = pytest.approx(float(probability), nan_ok=True)
        assert gate.probability(answer) == expected, name
        assert gate.defers(answer) == defers, name


@for_releases(FORMAT_3)
@pytest.mark.parametrize("gate_file", FORMAT_3.expected["gates"])
def test_a_gate_gives_the_same_reasons(release, gate_file):
    gate = load_gate(gate_file)

    for name, answer, (_, _, reason) in gate_cases(release, gate_file):
        if reason and reason.startswith(OTHER_SETTINGS):
            # The release listed stored paths here, where users now read their own names.
            names = re.split(", | and ", gate.reason(answer).removeprefix(OTHER_SETTINGS))
            assert gate.reason(answer).startswith(OTHER_SETTINGS), name
            for path, users_name in USERS_NAMES.items():
                assert (users_name in names) == bool(re.search(path, reason)), name
        else:
            assert gate.reason(answer) == reason, name


@for_releases(FORMAT_3)
def test_a_gate_words_a_question_as_before(release):
    for gate_file, prompt in release.expected["gate_prompts"].items():
        assert load_gate(gate_file).prompt("Where?") == prompt


@for_releases(*RELEASES)
def test_a_local_runs_gate_knows_its_model_settings_and_wording(release):
    gate = load_gate(LOCAL_GATE[release.name])
    (run,) = load_runs(f"runs/{LOCAL_RUN[release.name]}")
    trace = next(
        trace for trace in run.traces() if not trace.failure_status and trace.item.kind == "short"
    )
    prompt = trace.item.prompt
    assert gate.prompt(trace.item.question) == prompt
    assert gate.probability(trace) == gate.probability(dict(score(trace)) | {"status": "scored"})

    model = load_model("thinker")
    replies = model.ask([prompt] * 9, max_gen_toks=10)
    assert any(math.isfinite(gate.probability(reply)) for reply in replies)
    assert "settings" in gate.reason(model.ask(prompt, max_gen_toks=10, temperature=0.5))
    assert "wording" in gate.reason(model.ask("Where?", max_gen_toks=10))
