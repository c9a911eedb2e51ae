"""Replies as servers really send them: each gives the truth or no score, never another number."""

import json
import math
import random

import numpy as np
import pytest
from driving import command, traces_by_id
from made_runs import Report
from places import TESTS
from sources.test_files import imported, write_lines
from sources.test_server import trace_of
from stub_server import Stub, completion, entry

from lm_eval_uspace import score
from lm_eval_uspace.cli import main
from lm_eval_uspace.data.loading import load_items
from lm_eval_uspace.scores.compute import absent_score_reasons

FIELD = TESTS / "fixtures" / "field"
NLL = [0.15, 0.125, 0.1625, 0.15]
KINDS = {
    "stop_token_unlisted": {"mean_nll": NLL},
    "split_character_merged": {"length": [20, 8, 7]},
    "zero_and_stand_in": {"msp": None, "mean_nll": None},
    "thinking_chunks": {"length": [20, 27, 34, 41], "correct": [1, 0, 1, 0]},
    "thinking_only_in_total": {"length": [125, 902, 64, 1405]},
    "bare_harmony": {"correct": [1, 0, 1, 0]},
    "finish_reason_spelling": {"correct": [1, 0, math.nan, 0]},
    "flat_logprobs": {"mean_nll": NLL, "deepconf": None},
}


def field_run(kind, way, folder):
    metadata = json.dumps({"file": str(FIELD / f"{kind}.csv")})
    task = ["--tasks", "uspace_custom", "--metadata", metadata]
    if way == "imported":
        assert imported(FIELD / f"{kind}.jsonl", folder, *task) == 0
        return
    lines = map(json.loads, (FIELD / f"{kind}.jsonl").read_text(encoding="utf-8").splitlines())
    replies = {line["custom_id"]: line["response"]["body"] for line in lines}
    by_prompt = {
        i.prompt: replies[i.id] for i in load_items("custom", file=FIELD / f"{kind}.csv")[0]
    }
    with Stub(lambda body: by_prompt[body["messages"][0]["content"]]) as stub:
        args = f"base_url={stub.url},model=m,run_dir={folder}"
        command("--model", "uspace-api", "--model_args", args, *task)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["imported", "live"])
@pytest.mark.parametrize("kind", KINDS)
def test_field_replies(kind, way, tmp_path):
    field_run(kind, way, tmp_path / "runs")
    report = Report(tmp_path / "report", tmp_path / "runs")
    rows = report.rows("items")
    for name, wanted in KINDS[kind].items():
        actual = [float(row[name] or "nan") for row in rows] if name in rows[0] else None
        assert actual == (wanted and pytest.approx(wanted, abs=1e-4, nan_ok=True))
    if kind == "split_character_merged":
        assert all(row["mean_nll"] and row["deepconf"] for row in rows)
        assert float(rows[1]["mean_nll"]) == pytest.approx(0.1862, abs=1e-4)
        assert "counted 4 tokens in 2 answers but did not return them" in report.text
    if kind == "zero_and_stand_in":
        assert "zeros or -9999" in report.text
    if kind == "finish_reason_spelling":
        assert rows[2]["status"] == "truncated"


@pytest.mark.parametrize("name", ["inspect_log.json", "early_sample_log.d"])
@pytest.mark.parametrize("verb", ["import", "report"])
def test_other_logs_are_refused_by_name(name, verb, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main([verb, str(FIELD / name)]) == 1
    output = capsys.readouterr().err
    assert "--log_samples" in output
    assert "KeyError" not in output


def test_unnamed_filters_are_named_by_the_results_file(tmp_path):
    for name, accuracy in (("strict-match", 1 / 3), ("flexible-extract", 2 / 3)):
        report = Report(
            tmp_path / name, FIELD / "unnamed_filters.d", "--grading", f"exact_match,{name}"
        )
        assert report.number("metrics", metric="acc") == pytest.approx(accuracy)


WORDS = [" the", " river", " Rome", ",", " 42", "\n", " é", " 海", " 🌊", "ř"]


class Truth:
    """What a model really wrote: tokens of bytes, some ending within a character."""

    def __init__(self, rng):
        self.thinks, self.stops = rng.random() < 0.6, rng.random() < 0.8
        self.thought = (
            "Hm" + "".join(rng.choices(WORDS, k=rng.randint(8, 30))) if self.thinks else ""
        )
        self.answer = "It" + "".join(rng.choices(WORDS, k=rng.randint(1, 8))) + "."
        parts = [("thinking", self.thought), ("marker", "</think>")] if self.thinks else []
        if self.thinks:
            parts = [("marker", "<think>"), *parts]
        parts = [*parts, ("answer", self.answer)]
        if self.stops:
            parts.append(("stop", "<|im_end|>"))
        self.tokens = []
        for role, text in parts:
            data = text.encode()
            size = len(data) if role in ("marker", "stop") else rng.randint(2, 4)
            for start in range(0, len(data), size):
                self.tokens.append((role, data[start : start + size], -rng.uniform(0.01, 3)))

    def entries(self, *left_out):
        return [
            {**entry(data.decode(errors="replace"), value), "bytes": list(data)}
            for role, data, value in self.tokens
            if role not in left_out
        ]

    def reply(self, entries, *, inline=False, field="reasoning_content"):
        texts = {"content": self.answer, **({field: self.thought} if self.thinks else {})}
        if inline and self.thinks:
            texts = {"content": f"<think>{self.thought}</think>{self.answer}"}
        finish = "stop" if self.stops else "length"
        return completion([], finish=finish, used=len(self.tokens), entries=entries, **texts)


def merged(entries):
    """As llama.cpp, which has an entry only where a character ends."""
    merged, waiting = [], b""
    for piece in entries:
        waiting += bytes(piece["bytes"])
        if "\ufffd" not in (text := waiting.decode(errors="replace")):
            merged.append({**piece, "token": text, "bytes": list(waiting), "id": 1})
            waiting = b""
    return merged


def in_dialect(name, truth):
    """The reply, and the entries that its scores must come from, or None if it can have none."""
    listed = truth.entries()
    if name in ("openai", "inline", "reasoning"):
        field = "reasoning" if name == "reasoning" else "reasoning_content"
        return truth.reply(listed, inline=name == "inline", field=field), listed
    if name == "ollama":
        return truth.reply(listed := truth.entries("stop")), listed
    if name == "llama":
        return truth.reply(listed := merged(listed)), listed
    reply = truth.reply(listed)
    choice, usage = reply["choices"][0], reply["usage"]
    if name == "deepseek":
        thinking, answer = (
            truth.entries("marker", "stop", other) for other in ("answer", "thinking")
        )
        choice["logprobs"] = {"reasoning_content": thinking, "content": answer}
        return reply, thinking + answer
    if name == "sglang":
        choice["response_token_ids"] = list(range(len(listed)))
    if name == "together":
        columns = {"tokens": "token", "token_logprobs": "logprob"}
        choice["logprobs"] = {
            column: [piece[key] for piece in listed] for column, key in columns.items()
        }
    if name == "stripped":
        choice["message"] = {"content": truth.thought + truth.answer}
    if name == "mistral" and truth.thinks:
        thought = {"type": "thinking", "thinking": [{"type": "text", "text": truth.thought}]}
        choice["message"] = {"content": [thought, {"type": "text", "text": truth.answer}]}
    if name in ("answer_only", "gemini") and truth.thinks:
        choice["logprobs"] = {"content": (shown := truth.entries("thinking", "marker"))}
        if name == "gemini":
            choice["message"] = {"content": truth.answer}
            usage |= {"completion_tokens": len(shown), "total_tokens": 9 + len(listed)}
        return reply, None
    if name == "first_half":
        choice["logprobs"] = {"content": listed[: (len(listed) - 1) // 2]}
    if name == "twice":
        choice["logprobs"] = {"content": listed * 2}
    if name == "other_text":
        choice["logprobs"] = {"content": [entry(" no") for _ in listed]}
    return reply, None if name in ("first_half", "twice", "other_text") else listed


@pytest.mark.slow
@pytest.mark.parametrize(
    "dialect",
    [
        "openai",
        "inline",
        "reasoning",
        "ollama",
        "llama",
        "deepseek",
        "sglang",
        "together",
        "stripped",
        "mistral",
        "answer_only",
        "gemini",
        "first_half",
        "twice",
        "other_text",
    ],
)
def test_every_dialect_gives_the_truth_or_no_score(dialect):
    for seed in range(150):
        truth = Truth(random.Random(seed))
        reply, listed = in_dialect(dialect, truth)
        trace = trace_of(reply)
        scores = score(trace)
        assert scores["length"] == len(truth.tokens), seed
        assert trace.failure_status == (None if truth.stops else "truncated"), seed
        assert trace.answer == truth.answer, seed
        if listed is None:
            assert scores.keys() == {"length"}, seed
            assert absent_score_reasons(trace), seed
            continue
        values = [piece["logprob"] for piece in listed]
        assert scores["mean_nll"] == pytest.approx(-np.mean(values), rel=1e-5), seed
        assert trace.thinking == truth.thinks
        assert trace.unlisted == len(truth.tokens) - len(values)
        assert ("deepconf" in scores) == (dialect != "together")
        assert dialect != "sglang" or trace.token_ids.tolist() == list(range(len(values)))


def test_the_reason_for_no_score_is_the_true_one():
    truth = next(t for t in map(Truth, map(random.Random, range(9))) if t.thinks)
    for dialect, why in (("answer_only", "thinking"), ("other_text", "spell"), ("twice", "more")):
        assert why in absent_score_reasons(trace_of(in_dialect(dialect, truth)[0]))["mean_nll"]


def batch(folder, replies, ids="id,"):
    rows = [f"{n}," * bool(ids) + f"Which is number {n}?,Paris" for n in range(1, len(replies) + 1)]
    (folder / "q.csv").write_text("\n".join([f"{ids}question,answer", *rows]))
    lines = [{"custom_id": str(n), "response": {"body": r}} for n, r in enumerate(replies, 1)]
    metadata = json.dumps({"file": str(folder / "q.csv")})
    return write_lines(folder / "out.jsonl", lines), [
        "--tasks",
        "uspace_custom",
        "--metadata",
        metadata,
    ]


def test_what_is_no_answer_in_a_file_has_its_status_and_can_be_sent_again(tmp_path):
    blocked = {"error": {"code": "content_filter", "message": "No."}}
    replies = [
        completion(),
        blocked,
        completion([], finish="content_filter"),
        completion([]),
        completion(finish="paused"),
    ]
    path, task = batch(tmp_path, replies)
    for _ in range(2):
        assert imported(path, tmp_path / "runs", *task) == 0
    report = Report(tmp_path / "report", tmp_path / "runs")
    statuses = {row["id"]: row["status"] for row in report.rows("items")}
    assert [statuses[n] for n in "12345"] == ["scored", *["no_answer"] * 2, *["missing"] * 2]
    assert "'paused'" in report.text
    assert "There is no MSP" not in report.text
    assert imported(batch(tmp_path, [completion()] * 5)[0], tmp_path / "runs", *task) == 0
    assert not any(trace.failure_status for trace in traces_by_id(tmp_path / "runs").values())


def test_rows_without_ids_match_only_where_prompts_confirm_it(tmp_path, capsys):
    path, task = batch(tmp_path, [completion()] * 3, ids="")
    assert imported(path, tmp_path / "runs", *task) == 1
    assert "Add a column `id`" in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()

    def sent(shift):
        messages = [
            [{"role": "user", "content": f"Which is number {n + shift}?"}] for n in (1, 2, 3)
        ]
        lines = [{"custom_id": str(n), "body": {"messages": m}} for n, m in enumerate(messages, 1)]
        return write_lines(tmp_path / "in.jsonl", lines)

    words = ["--model_args", f"run_dir={tmp_path / 'runs'}", *task]
    assert main(["import", str(path), str(sent(1)), *words]) == 1
    assert "another question" in capsys.readouterr().err
    assert main(["import", str(path), str(sent(0)), *words]) == 0
    assert len(traces_by_id(tmp_path / "runs")) == 3


def test_text_without_usage_needs_weights_and_its_lens_a_confirmed_template(
    random_thinker, tmp_path, capsys
):
    reply = completion([" so", "</think>", " Paris"], entries=[])
    del reply["usage"]
    path, task = batch(tmp_path, [reply])
    assert imported(path, tmp_path / "bare", *task) == 1
    assert "pretrained=" in capsys.readouterr().err
    for name, more in (("doubted", ""), ("trusted", ",trust_template=True")):
        assert (
            imported(path, tmp_path / name, *task, args=f"pretrained={random_thinker}{more}") == 0
        )
        scores = score(traces_by_id(tmp_path / name)["1"])
        assert scores["length"] == 4
        assert "max_entropy" in scores
        assert ("ulens" in scores) == bool(more)
    assert "trust_template=True" in capsys.readouterr().out


def test_escape_codes_reach_no_terminal_and_no_file(tmp_path, capsys):
    evil = "\x1b]0;x\x07\x9b2J"
    lines = [
        {"id": f"a{evil}{n}", **completion(["It", evil]), "model": f"m{evil}"} for n in range(2)
    ]
    lines = [{"custom_id": f"a{evil}{n}", "response": line} for n, line in enumerate(lines)]
    assert imported(write_lines(tmp_path / "r.jsonl", lines), tmp_path / "runs") == 0
    report = Report(tmp_path / "report", tmp_path / "runs")
    answers = (report.out / "answers.csv").read_text().replace(",,\n", ",1,\n")
    (tmp_path / "labels.csv").write_text(answers)
    assert main(["grade", str(tmp_path / "runs"), "--labels", str(tmp_path / "labels.csv")]) == 0
    output = "".join(capsys.readouterr())
    files = "".join(path.read_text() for path in report.out.glob("*.*") if path.suffix != ".json")
    assert "Stored 2 labels" in output
    assert not set("\x1b\x07\x9b") & set(output + files)
