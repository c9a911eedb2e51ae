"""`uspace import`."""

import csv
import gzip
import json

import numpy as np
import plain
import pytest
import tiny
from driving import evaluate, traces_by_id
from harness.test_stock_tasks import SAY, Bench
from importing import snapshot, write_lines
from made_runs import Report
from reference_data import reference_file
from sources.test_server import served
from stub_server import completion
from transformers import AutoTokenizer

from lm_eval_uspace import load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.sources.chat import replay_jobs

pytestmark = pytest.mark.slow

ITEMS = load_items("demo")[0]


def imported(path, folder, *more, args=""):
    return main(
        [
            "import",
            str(path),
            "--model_args",
            f"run_dir={folder}{args and ','}{args}",
            *map(str, more),
        ]
    )


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    model = tiny.save(tiny.scripted_thinker(poison=False), folder / "model")
    evaluate(model, folder / "runs", limit=40, torch_random_seed=41, model_args={"block": 1})
    return model, load_runs(folder / "runs")[0]


def authors_layout(root, model, run, change=lambda records: None):
    records = [
        {
            "id": t.item_id,
            "prompt_ids": t.prompt_ids.tolist(),
            "gen_ids": t.token_ids.tolist(),
            "finish": t.finish,
            "tlen": len(t.token_ids),
        }
        for t in run.traces()
    ]
    change(records)
    write_lines(root / "traces" / "tiny" / "demo_s41.jsonl.gz", records)
    meta = {
        "hf": model,
        "revision": "main",
        "seed": 41,
        "budget": 16,
        "sampling": {"temperature": 1.0, "top_p": 1.0, "top_k": -1},
        "chat_kwargs": {},
    }
    (root / "traces" / "tiny" / "demo_s41.meta.json").write_text(json.dumps(meta))
    (root / "uspace").mkdir()
    np.savez(root / "uspace" / "tiny.npz", U=run.basis)
    return root / "traces"


def test_the_authors_layout_gives_the_original_scores_and_a_second_import_changes_nothing(
    original, tmp_path
):
    path, runs = authors_layout(tmp_path, *original), tmp_path / "runs"
    assert imported(path, runs, "--tasks", "uspace_demo", args="block=1") == 0
    traces, expected = traces_by_id(runs), traces_by_id(original[1].path)
    assert traces.keys() == expected.keys()
    assert {t.finish for t in traces.values()} == {
        "stop",
        "length",
    }
    for item_id, trace in traces.items():
        assert score(trace) == pytest.approx(score(expected[item_id]), abs=1e-3, nan_ok=True)
        assert trace.answer == expected[item_id].answer
        assert trace.finish == expected[item_id].finish
        assert trace.seed == 41
        assert trace.retokenised is False
    before = snapshot(runs)
    assert imported(path, runs, "--tasks", "uspace_demo", args="block=1") == 0
    assert snapshot(runs) == before


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"id": "nobody"}, "has no item 'nobody'"),
        ({"gen_ids": [5, 999]}, "token id 999"),
        ({"gen_ids": [5, -1]}, "token id -1"),
        ({"gen_ids": ["5"]}, "lists of token ids"),
        ({"prompt_ids": [5, 6, 7]}, "answers another prompt"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(change, cause, original, tmp_path, capsys):
    path = authors_layout(tmp_path, *original, lambda records: records[30].update(change))
    assert imported(path, tmp_path / "runs", "--tasks", "uspace_demo") == 1
    output = capsys.readouterr().err
    assert cause in output
    assert "line 31" in output
    assert not (tmp_path / "runs").exists()


def test_real_replies_have_the_mean_nll_of_their_numbers_and_can_be_labelled(tmp_path):
    folder = reference_file("responses/gpt41_nano.json.gz").parent
    assert imported(folder, tmp_path / "runs") == 0
    traces = {
        trace.item_id: trace for run in load_runs(tmp_path / "runs") for trace in run.traces()
    }
    for path in folder.iterdir():
        reply = json.loads(gzip.decompress(path.read_bytes()))
        numbers = [listed["logprob"] for listed in reply["choices"][0]["logprobs"]["content"]]
        expected = {
            "length": len(numbers),
            "msp": -np.exp(numbers[0]),
            "mean_nll": -np.mean(numbers),
            "answer_nll": -np.mean(numbers),
            "sum_nll": -np.sum(numbers),
        }
        assert score(traces.pop(reply["id"])) == pytest.approx(expected, rel=1e-6)
    rows = [
        {**row, "correct": 1} for row in Report(tmp_path / "out", tmp_path / "runs").rows("answers")
    ]
    with (tmp_path / "labels.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    assert main(["grade", str(tmp_path / "runs"), "--labels", str(tmp_path / "labels.csv")]) == 0
    labelled = Report(tmp_path / "out", tmp_path / "runs", "--grading", "labels")
    assert [row["correct"] for row in labelled.rows("items")] == ["1"] * 3


def batch_line(item_id, reply):
    return {
        "id": "batch_req_1",
        "custom_id": item_id,
        "response": {"status_code": 200, "body": reply},
        "error": None,
    }


@pytest.mark.parametrize("form", ["batch", "array", "beside its request", "utf-16"])
def test_saved_completions_find_their_items(form, tmp_path, capsys):
    records = [batch_line(item.id, completion([item.gold, "."])) for item in ITEMS[:3]]
    if form == "beside its request":
        asked = [[{"role": "user", "content": item.prompt}] for item in ITEMS]
        records = [
            {"request": {"messages": m}, "response": r["response"]["body"]}
            for m, r in zip(asked, records, strict=False)
        ]
    records.append({"custom_id": ITEMS[3].id, "response": None, "error": {"code": "expired"}})
    path = write_lines(tmp_path / "out.jsonl", records)
    if form in ("array", "utf-16"):
        path.write_text(
            json.dumps(records, indent=1), encoding="utf-16" if form == "utf-16" else "utf-8-sig"
        )
    assert imported(path, tmp_path / "runs", "--tasks", "uspace_demo") == 0
    assert {t.item for t in traces_by_id(tmp_path / "runs").values()} == set(ITEMS[:3])
    assert "1 requests have no complete answer" in capsys.readouterr().out
    before = snapshot(tmp_path / "runs")
    other = write_lines(tmp_path / "other.jsonl", [batch_line(ITEMS[0].id, completion())])
    assert imported(other, tmp_path / "runs", "--tasks", "uspace_demo") == 1
    assert "another --seed" in capsys.readouterr().err
    assert snapshot(tmp_path / "runs") == before


@pytest.mark.parametrize("with_numbers", [True, False])
def test_completions_are_replayed_and_marked_as_tokenised_again(
    with_numbers, random_thinker, tmp_path
):
    model, records = tiny.random_model(), []
    for seed, item in enumerate(ITEMS[:4]):
        reply = served(model, ids=None)(
            {"messages": [{"role": "user", "content": item.prompt}], "seed": seed}
        )
        if not with_numbers:
            reply["choices"][0]["logprobs"] = None
        records.append(batch_line(item.id, reply))
    path = write_lines(tmp_path / "out.jsonl", records)
    args = f"pretrained={random_thinker},trust_template={not with_numbers}"
    assert imported(path, tmp_path / "runs", "--tasks", "uspace_demo", args=args) == 0
    (run,) = load_runs(tmp_path / "runs")
    for trace in run.traces():
        assert len(trace.token_ids) == 12
        assert trace.readout == 9
        assert trace.retokenised is True
        plain.assert_trace_matches(trace, model, run.block, run.basis)
    assert "4 answers came as text" in Report(tmp_path / "out", run.path).text


@pytest.mark.parametrize("is_templated", [True, False])
def test_a_raw_prompt_is_replayed_only_as_it_was_sent(is_templated, original, tmp_path, capsys):
    model, run = original
    trace = next(run.traces())
    prompt = trace.item.prompt
    if is_templated:
        prompt = AutoTokenizer.from_pretrained(model).decode(trace.prompt_ids)
    reply = {"model": "m", "choices": [{"text": "so</think>Rome", "finish_reason": "stop"}]}
    record = {"id": trace.item_id, "request": {"prompt": prompt}, "response": reply}
    path = write_lines(tmp_path / "out.jsonl", [record])
    args = f"pretrained={model},lens=off"
    status = imported(path, tmp_path / "runs", "--tasks", "uspace_demo", args=args)
    assert status == (0 if is_templated else 1)
    assert ("answers another prompt" in capsys.readouterr().err) != is_templated


def test_a_log_that_samples_without_a_temperature_asks_for_one(random_thinker, tmp_path, capsys):
    bench = Bench(tmp_path)
    samples = bench(random_thinker, bench.task("say", **SAY), kind="hf")["samples"]
    for sample in samples:
        gen_kwargs = sample["arguments"]["gen_args_0"]["arg_1"]
        gen_kwargs.pop("temperature", None)
        gen_kwargs["do_sample"] = True
    log = write_lines(tmp_path / "logs" / "samples_say_2026-01-01T00-00-00.1.jsonl", samples)
    assert imported(log, tmp_path / "in", args=f"pretrained={random_thinker}") != 0
    assert "--gen_kwargs temperature=T" in capsys.readouterr().err


@pytest.mark.parametrize("weights", [True, False])
def test_logged_samples_keep_their_verdicts(weights, random_thinker, tmp_path):
    bench = Bench(tmp_path)
    results = bench(random_thinker, bench.task("say", **SAY), kind="hf")
    log = write_lines(
        tmp_path / "logs" / "samples_say_2026-01-01T00-00-00.1.jsonl", results["samples"]
    )
    assert imported(log, tmp_path / "in", args=f"pretrained={random_thinker}" * weights) == 0
    from_run, from_log = (
        Report(tmp_path / "ours", tmp_path / "in"),
        Report(tmp_path / "theirs", log),
    )
    verdicts = [
        {r["id"]: r.get("task_correct", r["correct"]) for r in report.rows("items")}
        for report in (from_run, from_log)
    ]
    assert verdicts[0] == verdicts[1]
    assert ("ulens" in from_run.rows("items")[0]) == weights
    assert ("in characters" in from_run.text) != weights
    (run,) = load_runs(tmp_path / "in")
    for trace in run.traces() if weights else ():
        if len(trace.token_ids):
            plain.assert_trace_matches(trace, tiny.random_model(), run.block, run.basis)


@pytest.mark.parametrize(("config", "thinks"), [({}, True), ({"gen_prefix": "It is"}, False)])
def test_a_log_thinks_unless_its_task_begins_the_answer(config, thinks, thinker, tmp_path):
    bench, logs = Bench(tmp_path), tmp_path / "logs"
    task = bench.task("say", **SAY, **config)
    results = bench(thinker, task, "--apply_chat_template", kind="hf", limit=2)
    write_lines(logs / "samples_say_2026-01-01T00-00-00.1.jsonl", results.pop("samples"))
    (logs / "results_2026-01-01T00-00-00.1.json").write_text(json.dumps(results))
    assert imported(logs, tmp_path / "in", args=f"pretrained={thinker},lens=off") == 0
    (run,) = load_runs(tmp_path / "in")
    assert (run.settings.marker is not None) == thinks


def test_real_logs_import(tmp_path):
    folder = reference_file("sample_logs/results_2026-01-21T03-44-18.458309.json.gz").parent
    assert imported(folder, tmp_path / "runs") == 0
    tasks = {cell.task for run in load_runs(tmp_path / "runs") for cell in run.cells()}
    assert tasks == {"math_perturbed_full", "truthfulqa_gen"}
    assert Report(tmp_path / "out", tmp_path / "runs").rows("answers", task="truthfulqa_gen")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no answer to import"),
        ('{"choices": [', "line 1"),
        ("5", "no JSON object"),
        ('\n{"a": 1}', "line 2"),
    ],
)
def test_a_file_of_something_else_is_refused(text, cause, tmp_path, capsys):
    (tmp_path / "x.json").write_text(text)
    assert imported(tmp_path / "x.json", tmp_path / "runs") == 1
    assert cause in capsys.readouterr().err


GARBLED = ["x" * 40, "</think>", "Dvo", "\ufffd", "\ufffd", "ak", ""]


@pytest.mark.parametrize(
    ("reply", "ending"),
    [
        (completion(GARBLED, content="x" * 40 + "</think>Dvo\u0159ak"), "</think>Dvo\u0159ak"),
        (completion(["Oslo"], entries=[], used=9, reasoning="hmm"), "hmm\n</think>\n\nOslo"),
        (completion(["Oslo"], entries=[], used=9, reasoning="hmm\n"), "hmm\n</think>\n\nOslo"),
        (completion(["Oslo"], entries=[], used=9, reasoning=""), "</think>\n\nOslo"),
        (completion(["Oslo" * 9], entries=[], used=70, reasoning=""), None),
    ],
    ids=["split character", "stripped", "half stripped", "empty thinking", "hidden thinking"],
)
def test_a_replay_reads_the_text_as_the_model_wrote_it(
    reply, ending, random_thinker, tmp_path, monkeypatch
):
    monkeypatch.setattr(replay_jobs, "closing_text", lambda *_: "\n</think>\n\n")  # As Qwen3's.
    for listed in (reply["choices"][0]["logprobs"] or {}).get("content", ()):
        listed |= {"bytes": None, "logprob": -9999, "top_logprobs": []}
    path = write_lines(tmp_path / "out.jsonl", [batch_line(ITEMS[0].id, reply)])
    args = f"pretrained={random_thinker}"
    status = imported(path, tmp_path / "runs", "--tasks", "uspace_demo", "--subset", args=args)
    assert status == (0 if ending else 1)
    for trace in load_runs(tmp_path / "runs")[0].traces() if ending else ():
        assert ending in trace.text
        assert not trace.failure_status
