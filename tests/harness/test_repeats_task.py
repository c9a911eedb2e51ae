"""A built-in task with `repeats`, recorded and imported from its log."""

import inspect
import json
import re
import shutil
from collections import Counter
from itertools import count

import pytest
from driving import command
from harness.test_stock_tasks import METRIC, Bench
from importing import FIELD, by_item, run_import, stored_traces, write_lines
from lm_eval.tasks.hendrycks_math.utils import process_results
from made_runs import Report
from stub_server import Stub, completion

from lm_eval_uspace import load_runs
from lm_eval_uspace.data.draw import sample_seed

FIRST_WORD = {"function": "regex", "regex_pattern": r"(\w+)"}
VOTE = [FIRST_WORD, {"function": "majority_vote"}, {"function": "take_first"}]
SELF_CONSISTENCY = {
    "repeats": 3,
    "generation_kwargs": {"until": ["Q:"], "max_gen_toks": 6, "do_sample": True, "temperature": 1},
    "metric_list": [METRIC],
    "filter_list": [
        {"name": "maj@3", "filter": VOTE},
        {"name": "maj@2", "filter": [{"function": "take_first_k", "k": 2}, *VOTE]},
    ],
}


def first_word(text):
    word = re.search(r"\w+", text)
    return word[0] if word else "[invalid]"


def assert_the_task_got_the_stored_samples(results, run_dir):
    traces = stored_traces(run_dir)
    verdicts = []
    for sample in results["samples"]:
        answers = [trace.answer for trace in traces if trace.item_id == str(sample["doc_id"])]
        assert len(answers) == 3
        assert sample["resps"] == [answers]
        if sample["filter"] == "maj@3":
            ((vote, _),) = Counter(map(first_word, answers)).most_common(1)
            verdicts.append(vote == "Paris")
    assert results["results"]["vote"]["exact_match,maj@3"] == sum(verdicts) / len(verdicts)


def test_no_two_seeds_share_a_sample():
    seeds = [sample_seed(seed, sample) for seed in (0, 1, 2, 10, 1234) for sample in range(64)]
    assert len(set(seeds)) == len(seeds)


@pytest.mark.slow
def test_local_weights_record_each_sample(random_thinker, tmp_path):
    bench = Bench(tmp_path)
    results = bench(random_thinker, bench.task("vote", **SELF_CONSISTENCY), limit=3)
    assert_the_task_got_the_stored_samples(results, bench.runs)
    assert len({tuple(trace.token_ids) for trace in stored_traces(bench.runs)}) == 9


@pytest.mark.slow
def test_a_server_records_each_sample_with_its_own_verdict(tmp_path):
    bench = Bench(tmp_path)
    replies = [["Paris", "."], ["Rome", " maybe", "."], ["Paris", " it", " is", "."], ["Oslo", "."]]
    calls = count()
    with Stub(lambda _body: completion(replies[next(calls) % 4])) as stub:
        args = f"base_url={stub.url},model=m,run_dir={bench.runs},num_concurrent=1"
        task = bench.task("vote", **SELF_CONSISTENCY)
        words = ["--model", "uspace-api", "--model_args", args, "--tasks", task, "--log_samples"]
        results = command(*words, "--include_path", tmp_path, limit=7)
    assert len({body["seed"] for body in stub.bodies}) == 21
    assert_the_task_got_the_stored_samples(results, bench.runs)

    report = Report(tmp_path / "out", bench.runs)
    expected = [first_word(trace.answer) for trace in stored_traces(bench.runs)]
    assert sum(by_item(report, "prediction").values(), []) == expected
    correct = [str(int(word == "Paris")) for word in expected]
    assert sum(by_item(report, "correct").values(), []) == correct
    rows = report.rows("metrics", task="vote", score="mean_nll", metric="auroc")
    aurocs = [float(row["value"]) for row in rows if row["seed"].isdigit()]
    assert results["results"]["vote"]["auroc,mean_nll"] == pytest.approx(sum(aurocs) / 3)


@pytest.fixture
def logs(tmp_path):
    return shutil.copytree(FIELD / "repeats" / "logs", tmp_path / "logs")


def change_config(logs, **changes):
    (path,) = logs.rglob("results_*")
    results = json.loads(path.read_text())
    results["configs"]["sums_sc"] |= changes
    path.write_text(json.dumps(results))


def change_samples(logs, change):
    (path,) = logs.rglob("samples_*")
    samples = [json.loads(line) for line in path.read_text().splitlines()]
    for sample in samples:
        change(sample)
    write_lines(path, samples)


def task_verdicts(run_dir):
    (run,) = load_runs(run_dir)
    cells = {cell.seed: cell for cell in run.cells()}
    traces = stored_traces(run_dir)
    return [cells[trace.seed].task_verdicts(trace.item_id, trace.answer) for trace in traces]


@pytest.mark.slow
def test_a_log_imports_as_samples(logs, tmp_path):
    def pad_last_item(sample):  # As a run on several processes does.
        if sample["doc_id"] == 1:
            sample["resps"][0] *= 2

    change_samples(logs, pad_last_item)
    assert run_import(tmp_path / "runs", logs) == 0
    report = Report(tmp_path / "out", tmp_path / "runs")
    assert by_item(report, "correct") == {"0": list("0111"), "1": list("1001")}
    assert by_item(report, "prediction") == {"0": list("8999"), "1": ["13", "12", "12", "13"]}
    assert "disagreement" in report.rows("items")[0]


@pytest.mark.slow
def test_the_grading_code_of_lm_evals_own_tasks_is_found(logs, tmp_path):
    def add_solution(sample):
        sample["doc"]["solution"] = rf"\boxed{{{sample['target']}}}"

    change_samples(logs, add_solution)
    change_config(logs, process_results=inspect.getsource(process_results))
    assert run_import(tmp_path / "runs", logs) == 0
    verdicts = [verdict["exact_match,maj@4"] for verdict in task_verdicts(tmp_path / "runs")]
    assert verdicts == [False, True, True, True, True, False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        {"process_results": "def process_results(doc, results):\n    raise SystemExit"},
        {"metric_list": [{"metric": "exact_match", "ignore_numbers": True}]},
    ],
    ids=["unknown code", "other verdicts than the log's"],
)
def test_samples_stay_ungraded_where_the_grading_cannot_be_rebuilt(change, logs, tmp_path, caplog):
    change_config(logs, **change)
    assert run_import(tmp_path / "runs", logs) == 0
    assert task_verdicts(tmp_path / "runs") == [{}] * 8
    assert "imported ungraded" in caplog.text
