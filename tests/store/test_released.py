"""What release 0.2.0 stored still opens, resumes and gives the figures that it gave then.

That release wrote fixtures/format-2 with the commands below, and expected.json holds its figures.
Never write them again with newer code. Only the public interface is used here, so that these
tests outlive any change of the internals.
"""

import csv
import hashlib
import json
import math
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from driving import command
from made_runs import Report
from places import TESTS
from safetensors.numpy import load_file, save_file
from stub_server import Stub, completion, entry

from lm_eval_uspace import load_gate, load_model, load_runs, score
from lm_eval_uspace.cli import main

FIXTURES = TESTS / "fixtures" / "format-2"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())

OWN = ["--tasks", "uspace_custom", "--metadata", '{"file": "questions.csv"}']
SHORT = [*OWN, "--gen_kwargs", "max_gen_toks=10"]
STOCK = ["--log_samples", "--device", "cpu", "--tasks"]
LOCAL, SERVER = "pretrained=thinker", "base_url={url},model=m"
EXPLICIT = f"{LOCAL},lens=off,language_model_only=False"
# By kind: lm_eval's --model, --model_args, further words and --limit.
EVALUATIONS = {
    "own": ("uspace-hf", LOCAL, SHORT, None),
    "forced": ("uspace-hf", f"{LOCAL},think_budget=4", SHORT, 6),
    "lens-off": ("uspace-hf", f"{LOCAL},lens=off", SHORT, 8),
    "lens-file": ("uspace-hf", f"{LOCAL},lens=basis.safetensors", SHORT, 4),
    "stock": ("uspace-hf", f"{LOCAL},record=True", [*STOCK, "say", "--apply_chat_template"], 8),
    "choices": ("uspace-hf", f"{LOCAL},record=True", [*STOCK, "pick"], 8),
    "server": ("uspace-api", SERVER, OWN, 6),
    "replay": ("uspace-api", f"{SERVER},replay=thinker", OWN, 6),
    "vllm": ("uspace-vllm", LOCAL, SHORT, 4),
    "vllm-explicit": ("uspace-vllm", EXPLICIT, SHORT, 4),
    # As release 0.1 named it, which counted language_model_only among the settings.
    "vllm-older": ("uspace-vllm", EXPLICIT, SHORT, 4),
}
IMPORTS = {"completions": ["completions.jsonl", *OWN], "samples": ["logs"]}
KINDS = [*EVALUATIONS, *IMPORTS]
SCORE = ["score", "runs/own", "--add", "p_true,semantic_entropy", "--limit", "4", "--samples", "3"]
SCORE += ["--nli_model", "nli", "--model_args", LOCAL]
# The thinker's kinds of token, each with the head's weights for the tokens that may follow it.
THOUGHTS, ANSWERS = [" hmm", " well", " so", " maybe"], [" Paris", " Rome"]
CHAIN = [
    ([], dict.fromkeys(THOUGHTS, 0)),
    (THOUGHTS, dict.fromkeys([*THOUGHTS, "</think>"], 0)),
    (["</think>"], dict.fromkeys(ANSWERS, 0)),
    (ANSWERS, {"<eos>": 0, **dict.fromkeys(ANSWERS, -0.5)}),
]


def write_weights(folder):
    """Like `tiny.scripted_thinker`, but from a hash: torch's random bits differ between CPUs."""
    config, weights = hf.AutoConfig.from_pretrained(folder), {}
    for name, like in getattr(hf, config.architectures[0])(config).state_dict().items():
        whole = np.frombuffer(hashlib.shake_128(name.encode()).digest(like.numel()), np.int8)
        weights[name] = whole.reshape(like.shape).astype(np.float32) / 512 + ("norm" in name)
    if "lm_head.weight" in weights:
        ids = hf.AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids
        embedding, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
        for name in filter(re.compile("o_proj|down_proj").search, weights):
            weights[name][:4] = 0
        weights["model.norm.weight"][:4], embedding[:, :4], head[:, :4] = 1, [30, 0, 0, 0], -2.5
        for column, (tokens, following) in enumerate(CHAIN):
            embedding[ids(tokens), :4] = 30 * np.eye(4)[column]
            head[ids([*following]), column] = [*following.values()]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()


def recorded_reply(body):
    """What a server on the thinker's weights answered."""
    said = json.loads(Path("replies.json").read_text())[body["messages"][-1]["content"]]
    pieces = [token for token, _, _ in said["tokens"]]
    entries = [entry(token, logprob) | {"id": id_} for token, id_, logprob in said["tokens"]]
    reply = completion(pieces, entries=entries, reasoning="".join(pieces[:-3]), content=pieces[-2])
    reply["usage"]["prompt_tokens"] = said["prompt_tokens"]
    return reply


def run_command(kind, run_dir):
    """Returns the requests that the server got."""
    if kind in IMPORTS:
        assert main(["import", *IMPORTS[kind], "--model_args", f"run_dir={run_dir}"]) == 0
        return []
    model, args, words, limit = EVALUATIONS[kind]
    tasks = ["--include_path", Path("tasks").resolve()] if "record" in args else []
    with Stub(recorded_reply) as stub:
        args = f"{args.format(url=stub.url)},run_dir={run_dir}"
        command("--model", model, "--model_args", args, *words, *tasks, limit=limit)
    return stub.bodies


def report(kind, grading):
    return Report(Path("report"), f"runs/{kind}", *["--grading", grading] * (grading != "default"))


def value(text):
    try:
        return float(text)
    except ValueError:
        return text


def near(expected):
    return {
        key: pytest.approx(one, rel=1e-5, abs=1e-7) if isinstance(one, float) else one
        for key, one in expected.items()
    }


def assert_same_figures(kind, grading):
    """New rows and columns may come. Intervals are left free."""
    found, expected = report(kind, grading), EXPECTED["runs"][kind]["reports"][grading]
    items = {row["id"]: row for row in found.rows("items")}
    assert items.keys() == expected["items"].keys()
    for id_, row in expected["items"].items():
        then = dict(zip(expected["columns"], row, strict=True))
        assert {name: value(items[id_][name]) for name in then} == near(then)
    metrics = {(row["score"], row["metric"]): value(row["value"]) for row in found.rows("metrics")}
    then = {(name, m): x for name, own in expected["metrics"].items() for m, x in own.items()}
    assert {key: metrics.get(key) for key in then} == near(then)


def snapshot():
    return {path: path.read_bytes() for path in Path("runs").rglob("*") if path.is_file()}


def names(run_dir):
    (run,) = load_runs(run_dir)
    return {"folder": run.path.name, "fingerprint": run.fingerprint}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = shutil.copytree(FIXTURES, tmp_path_factory.mktemp("released") / "copy")
    for name, sha256 in EXPECTED["weights"].items():
        shutil.copytree(folder / "tokenizer", folder / name, dirs_exist_ok=True)
        assert write_weights(folder / name) == sha256
    return folder


@pytest.fixture(autouse=True)
def in_the_copy(copy, monkeypatch):
    """With the runs as they were released, and a stand-in for vLLM."""
    shutil.rmtree(copy / "runs")
    shutil.copytree(FIXTURES / "runs", copy / "runs")
    monkeypatch.chdir(copy)
    monkeypatch.syspath_prepend(copy / "stand-in")
    real = sys.modules.pop("vllm", None)
    yield
    sys.modules.pop("vllm", None)
    sys.modules.update({"vllm": real} if real else {})


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """The modules that have run. The cache is empty, so that a new fit of the lens shows too."""
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path))
    seen = []
    with torch.nn.modules.module.register_module_forward_hook(lambda one, *_: seen.append(one)):
        yield seen


@pytest.mark.parametrize("kind", KINDS)
def test_a_folder_gives_the_same_figures_and_reading_changes_no_byte(kind):
    before, reports = snapshot(), EXPECTED["runs"][kind]["reports"]
    for grading in reports:
        assert_same_figures(kind, grading)
    assert names(f"runs/{kind}") == EXPECTED["runs"][kind]["names"]
    scores = {trace.item_id: score(trace) for trace in load_runs(f"runs/{kind}")[0].traces()}
    assert scores.keys() == EXPECTED["runs"][kind]["scores"].keys()
    for id_, then in EXPECTED["runs"][kind]["scores"].items():
        assert {name: scores[id_][name] for name in then} == near(then)
    assert snapshot() == before


# A forced run only has to open: its settings may change.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "forced"])
def test_the_same_command_finds_its_work_done(kind, passes):
    before = snapshot()
    requests = run_command(kind, f"runs/{kind}")
    assert names(f"runs/{kind}") == EXPECTED["runs"][kind]["names"]
    assert not passes and not requests
    assert kind not in IMPORTS or snapshot() == before
    for grading in EXPECTED["runs"][kind]["reports"].keys() & {"judge", "labels"}:
        assert_same_figures(kind, grading)


# A new run on a server is sent neutral values, and so has other settings.
@pytest.mark.parametrize("kind", sorted({*KINDS} - {"forced", "vllm-older", "server", "replay"}))
def test_the_same_command_gives_a_new_run_the_same_fingerprint(kind, tmp_path):
    run_command(kind, tmp_path)
    assert names(tmp_path) == EXPECTED["runs"][kind]["names"]


def test_added_scores_are_found_done(passes, capsys):
    before = snapshot()
    assert main([*SCORE, "--dry_run"]) == 0
    assert re.findall(r"(\d+) items done, (\d+) to", capsys.readouterr().out) == [("4", "0")] * 2
    assert snapshot() == before
    assert main(SCORE) == 0 and not passes


def test_a_released_answers_csv_still_takes_a_label():
    with Path("answers.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    next(row for row in rows if row["correct"] == "0")["correct"] = "1"
    with Path("edited.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    assert main(["grade", "runs/lens-off", "--labels", "edited.csv"]) == 0
    found = report("lens-off", "labels").rows("items")
    assert {row["id"]: row["correct"] for row in found} == {r["id"]: r["correct"] for r in rows}


def test_the_basis_loads_without_a_fit(passes):
    model = load_model("thinker", lens="basis.safetensors")
    np.testing.assert_array_equal(model.basis, load_file("basis.safetensors")["basis"])
    np.testing.assert_array_equal(model.basis, load_runs("runs/own")[0].basis)
    assert not passes
    assert math.isfinite(model.ask("Where?", max_gen_toks=60).scores["ulens"]) and passes


@pytest.mark.parametrize("name", EXPECTED["gates"])
def test_a_gate_decides_as_before(name):
    gate = load_gate(name)
    for scores, probability, defers in EXPECTED["gates"][name]:
        assert gate.probability(scores) == pytest.approx(float(probability), nan_ok=True)
        assert gate.defers(scores) == defers


def test_a_runs_gate_knows_its_model_settings_and_wording():
    gate, model = load_gate("gate-of-run.json"), load_model("thinker")
    traces = load_runs("runs/own")[0].traces()
    trace = next(one for one in traces if not one.fault and one.item.kind == "short")
    assert gate.prompt(trace.item.question) == trace.item.prompt
    assert gate.probability(trace) == gate.probability(dict(score(trace)) | {"status": "scored"})
    replies = model.ask([trace.item.prompt] * 9, max_gen_toks=10)
    assert any(math.isfinite(gate.probability(reply)) for reply in replies)
    assert "settings" in gate.reason(model.ask(trace.item.prompt, max_gen_toks=10, temperature=0.5))
    assert "wording" in gate.reason(model.ask("Where?", max_gen_toks=10))
