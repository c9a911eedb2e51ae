"""`read`, the layer and padding studies, and steering, each held against a plain pass."""

import shutil

import numpy as np
import plain
import pytest
import tiny
import torch
from driving import evaluate, traces_by_id
from engines import small_chunks
from harness.test_stock_tasks import PICK, Bench
from made_runs import Report, make_cell, make_run, write_table
from sklearn.metrics import roc_auc_score

from lm_eval_uspace import UspaceError, load_model, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.store.stored_scores import STUDIES_FOLDER, stored_scores
from lm_eval_uspace.store.trace import DOUBT_KINDS

pytestmark = pytest.mark.slow

WORDS = tiny.tokenizer()
MARKER = WORDS.convert_tokens_to_ids("</think>")
QUESTIONS = [f"What is no. {i}?" + " Say." * (i % 3) for i in range(10)]


@pytest.fixture(scope="module")
def weights():
    return tiny.scripted_thinker(poison=False)


@pytest.fixture(scope="module")
def folder(weights, tmp_path_factory):
    return tiny.save(weights, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    return load_model(folder)


def run_on(folder, root, n=40, **options):
    questions = {"question": [f"City {i}?" for i in range(n)], "answer": ["Paris"] * n}
    metadata = {"file": str(write_table(root / "q.csv", questions))}
    options = {"gen_kwargs": {"max_gen_toks": 30}, "bootstrap_iters": 0, **options}
    evaluate(folder, root / "runs", tasks=["uspace_custom"], metadata=metadata, **options)
    return root / "runs"


@pytest.fixture(scope="module")
def bare(folder, tmp_path_factory):
    return run_on(folder, tmp_path_factory.mktemp("bare"))


@pytest.fixture
def runs(bare, tmp_path):
    return shutil.copytree(bare, tmp_path / "runs")


def plain_scores(weights, block, basis, prompt, tokens):
    logprobs, states = plain.forward(weights, block, prompt, tokens)
    return plain.nine_scores(logprobs, states, basis, tokens, MARKER)


def stored(runs):
    (added,) = stored_scores(load_runs(runs)[0].cells()[0], STUDIES_FOLDER)
    return {id_: record["values"] for id_, record in added.records().items()}


def test_reading_the_models_own_answer_gives_the_scores_of_ask(model):
    replies = [reply for reply in model.ask(QUESTIONS) if reply.status == "scored"]
    prompts = [r.trace.item.prompt for r in replies]
    texts = [r.trace.text for r in replies]
    bare_texts = [text.removesuffix("<eos>") for text in texts]
    for actual in (
        model.read(prompts, texts),
        model.read(list(zip(prompts, bare_texts, strict=True))),
        list(map(model.read, prompts, bare_texts)),
    ):
        for reply, read in zip(replies, actual, strict=True):
            assert read.scores == pytest.approx(reply.scores, abs=1e-4)
            assert read.answer == reply.answer
    assert replies


def test_a_text_that_the_model_would_not_write_equals_a_plain_pass(model, weights):
    reply, unended = model.read("Why?", ["Zürich, I think.</think> Rome or Paris", "No marker"])
    trace = reply.trace
    plain.assert_trace_matches(trace, weights, model.block, model.basis)
    assert "".join(trace.pieces()[trace.answer_span]) == " Rome or Paris<eos>"
    assert reply.scores["answer_nll"] == pytest.approx(-trace.logprob[trace.readout + 1 :].mean())
    assert reply.scores["sum_nll"] == pytest.approx(-trace.logprob.sum())
    z = trace.coordinates / np.linalg.norm(trace.coordinates, axis=1, keepdims=True)
    shares = np.log1p(np.exp(2 * z)) / np.log1p(np.exp(2 * z)).sum(1, keepdims=True)
    assert tuple(trace.shares) == DOUBT_KINDS
    np.testing.assert_allclose(list(trace.shares.values()), shares.T, atol=1e-6)
    assert unended.status == "no_marker"
    assert not unended.trace.pieces()[unended.trace.answer_span]
    for arguments, cause in (
        (("Why?", "a<eos>b"), "goes on after"),
        ((["a", "b"], ["c"]), "as many"),
        (("Why?",), "one prompt and one text"),
        (("Why?", "x" * 5000), "context"),
    ):
        with pytest.raises(UspaceError, match=cause):
            model.read(*arguments)


def test_a_layers_scores_are_those_of_a_run_at_that_block(
    runs, folder, weights, tmp_path, monkeypatch, capsys
):
    small_chunks(monkeypatch, 16)
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "together"))
    words = ["study", "layers", str(runs), "--blocks", "0,1,2"]
    assert main([*words, "--limit", "9"]) == 0
    assert main(words) == 0
    assert "9 items done" in capsys.readouterr().out
    monkeypatch.setenv("USPACE_CACHE_DIR", str(tmp_path / "alone"))
    values = stored(runs)
    traces = traces_by_id(runs)
    report = Report(tmp_path / "out", runs, figures=1)
    scored = {row["id"]: row["correct"] == "0" for row in report.rows("items", status="scored")}
    for block in range(3):
        basis = load_model(folder, block=block).basis
        for id_, item_values in values.items():
            tokens = traces[id_].prompt_ids.tolist(), traces[id_].token_ids.tolist()
            expected = plain_scores(weights, block, basis, *tokens)
            for name in ("a_cone", "ulens"):
                assert item_values[f"{name}@{block}"] == pytest.approx(expected[name], abs=1e-4)
        auroc = roc_auc_score(
            list(scored.values()), [values[id_][f"ulens@{block}"] for id_ in scored]
        )
        actual = report.number("layers", block=str(block), score="ulens", metric="auroc")
        assert actual == pytest.approx(auroc)
    assert "2 (the paper's)" in report.text
    assert "no finding" in report.text
    assert not any("@" in name for name in report.rows("items")[0])
    assert main([*words[:-1], "4"]) == 1
    assert "choose from 0 to 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"gen_kwargs": {"max_gen_toks": 30, "think_budget": 3}},
        {"model_args": {"thinking": False}},
    ],
    ids=["thinking", "forced", "plain"],
)
def test_padded_scores_equal_a_plain_pass(options, folder, weights, tmp_path):
    runs = run_on(folder, tmp_path, n=12, **options)
    assert main(["study", "padding", str(runs)]) == 0
    values = stored(runs)
    traces = traces_by_id(runs)
    (run,) = load_runs(runs)
    median = round(
        np.median([len(trace.token_ids) for trace in traces.values() if not trace.failure_status])
    )
    counting = WORDS.encode(", ".join(map(str, range(1, 999))), add_special_tokens=False)
    report = Report(tmp_path / "out", runs)
    for multiple in (1, 4, 16):
        filler = counting[: multiple * median]
        for id_, item_values in values.items():
            trace = traces[id_]
            tokens = traces[id_].token_ids.tolist()
            place = trace.forced.start or trace.readout if trace.thinking else 0
            padded = tokens[:place] + filler + tokens[place:]
            logprobs, states = plain.forward(weights, run.block, trace.prompt_ids.tolist(), padded)
            expected = plain.nine_scores(
                logprobs, states, run.basis, padded, MARKER if trace.thinking else -1
            )
            if trace.forced:
                chosen = np.insert(trace.chosen, place, [True] * len(filler))
                nll = -plain.signals(logprobs, padded)["logprob"][chosen].mean()
                expected = {"length": len(padded), "a_cone": expected["a_cone"], "mean_nll": nll}
            actual = {name: item_values[f"{name}@{multiple}"] for name in expected}
            assert actual == pytest.approx(expected, abs=1e-3)
        both = [score(traces[id_])["mean_nll"] for id_ in values]
        both += [item_values[f"mean_nll@{multiple}"] for item_values in values.values()]
        auroc = roc_auc_score([0] * len(values) + [1] * len(values), both)
        assert report.number("padding", tokens=str(len(filler)), score="mean_nll") == pytest.approx(
            auroc
        )
    assert report.number("padding", tokens=str(16 * median), score="length") == 1


def test_padding_goes_as_far_as_the_context_allows(runs, tmp_path):
    assert main(["study", "padding", str(runs), "--limit", "5", "--multiples", "1,1000"]) == 0
    assert len({row["tokens"] for row in Report(tmp_path / "out", runs).rows("padding")}) == 1
    assert main(["study", "padding", str(runs), "--multiples", "1000"]) == 1


def steered_pass(weights, block, direction, strength, prompt, tokens):
    def push(_block, _inputs, states):
        added = strength * states.norm(dim=-1, keepdim=True) * torch.tensor(direction)
        added[:, : len(prompt)] = 0
        seen.append(states + added)
        return seen[0]

    seen = []
    with weights.model.layers[block].register_forward_hook(push), torch.no_grad():
        logits = weights(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1).numpy(), seen[0][0, len(prompt) :].numpy()


def assert_steered(trace, weights, block, basis, strength=0.7):
    prompt = trace.prompt_ids.tolist()
    tokens = trace.token_ids.tolist()
    logprobs, states = steered_pass(weights, block, basis[:, 1], strength, prompt, tokens)
    np.testing.assert_allclose(trace.logprob, logprobs[range(len(tokens)), tokens], atol=1e-4)
    np.testing.assert_allclose(trace.coordinates, states @ basis, atol=1e-3)
    return logprobs


@pytest.mark.parametrize("mode", ["batched", "alone", "uncached"])
def test_steered_generation_and_reading_equal_a_plain_pass_with_a_hook(mode, random_thinker):
    model = load_model(random_thinker, steer="incompleteness:0.7")
    weights = tiny.random_model()
    if mode != "batched":
        runner = model.source.recorder.runner
        runner.mode = mode
        runner.can_batch_forced_passes = False
    replies = model.ask(QUESTIONS[:4], max_gen_toks=12, temperature=0)
    for reply in replies:
        logprobs = assert_steered(reply.trace, weights, model.block, model.basis)
        assert logprobs.argmax(1).tolist() == reply.trace.token_ids.tolist()
    for reply in model.read("Why?", ["So</think> A", "Hm, hm</think> B"]):
        assert_steered(reply.trace, weights, model.block, model.basis)


def test_a_steered_run_is_its_own_and_is_continued_under_the_same_steering(
    random_thinker, tmp_path
):
    def traces(budget=8, **args):
        options = {"gen_kwargs": {"max_gen_toks": budget}, "limit": 6, "bootstrap_iters": 0}
        results = evaluate(random_thinker, tmp_path, model_args=args, **options)
        (run,) = load_runs(results["config"]["uspace_runs"][0]["folder"])
        return run, {trace.item_id: trace for trace in run.traces()}

    def tokens(run_and_traces):
        return {id_: trace.token_ids.tolist() for id_, trace in run_and_traces[1].items()}

    unsteered = tokens(traces())
    assert tokens(traces(steer="ambiguity:0")) == unsteered
    assert tokens(traces(steer="random:0.7")) != unsteered
    assert tokens(traces(steer="incompleteness:0.7")) != unsteered
    for run, steered_traces in (
        traces(14, steer="incompleteness:0.70"),
        traces(steer="incompleteness:0.7", block=1),
    ):
        for trace in steered_traces.values():
            assert_steered(trace, tiny.random_model(), run.block, run.basis)
    report = Report(tmp_path / "out", tmp_path, "--compare-models", "steer=ambiguity:0:steer=off")
    assert report.number("models", score="answers", metric="length") == 0
    assert main(["study", "padding", str(run.path), "--model_args", "steer=ambiguity:1"]) == 1


def test_other_sources_and_bad_values_refuse_steering(folder):
    for args, cause in (
        (
            {"base_url": "http://127.0.0.1:9/v1", "model": "m", "steer": "random:1"},
            "only uspace-hf",
        ),
        ({"pretrained": folder, "steer": "doubt:1"}, "from ambiguity"),
        ({"pretrained": folder, "steer": "ambiguity:nan"}, "KIND:STRENGTH"),
        ({"pretrained": folder, "steer": "ambiguity:1", "lens": "off"}, "needs the basis"),
    ):
        with pytest.raises(UspaceError, match=cause):
            load_model(**args)
    with pytest.raises(UspaceError, match="only uspace-hf"):
        Recorder(folder, steer="random:1")


def test_the_kinds_of_doubt_at_the_read_out_and_along_the_thinking(tmp_path):
    cell = make_cell(make_run(tmp_path / "runs"), 80)
    report = Report(tmp_path / "out", tmp_path / "runs", figures=1)
    last_tenths = []
    for row in report.rows("items"):
        trace = cell.read(row["id"])
        shares = trace.shares["ambiguity"][: trace.readout + 1]
        assert float(row["share_ambiguity"]) == pytest.approx(shares[-1])
        last = [share for t, share in enumerate(shares) if 10 * t >= 9 * len(shares)]
        if last and row["correct"] == "0":
            last_tenths.append(np.mean(last))
    actual = report.number("kinds", kind="ambiguity", answers="wrong", tenth="10")
    assert actual == pytest.approx(np.mean(last_tenths))
    assert "Ambiguity is that" in report.text
    again = Report(tmp_path / "again", report.out / "items.csv")
    assert again.rows("items") == report.rows("items")
    assert not again.rows("metrics", score="share_ambiguity")


@pytest.mark.parametrize("change", ["block=1", "lens=off"])
def test_padding_refuses_another_reading_than_the_runs(change, runs, capsys):
    assert main(["study", "padding", str(runs), "--model_args", change]) == 1
    assert "Remove the --model_args that change these settings" in capsys.readouterr().err


def test_a_padding_study_keeps_its_work_when_the_run_grows(folder, tmp_path, capsys):
    words = ["study", "padding", str(tmp_path / "runs"), "--multiples", "1"]
    medians = []
    for limit in (3, 40):
        runs = run_on(folder, tmp_path, limit=limit)
        lengths = [
            len(trace.token_ids)
            for trace in traces_by_id(runs).values()
            if not trace.failure_status
        ]
        medians.append((round(np.median(lengths)), len(lengths)))
        assert main(words) == 0
    assert medians[0][0] != medians[1][0]
    assert f"padding: {medians[0][1]} items done" in capsys.readouterr().out


def test_shards_in_separate_folders_all_count_in_the_padding_study(folder, tmp_path):
    folders = []
    medians = []
    for index in range(3):
        root = tmp_path / str(index)
        root.mkdir()
        runs = run_on(folder, root, n=18, model_args={"shard": f"{index}/3"})
        folders.append(runs)
        assert main(["study", "padding", str(runs), "--multiples", "4"]) == 0
        (added,) = stored_scores(load_runs(runs)[0].cells()[0], STUDIES_FOLDER)
        medians += [added.settings["median"]] * len(added.records())
    assert len(set(medians)) > 1
    report = Report(tmp_path / "out", *folders)
    assert {row["tokens"] for row in report.rows("padding")} == {str(round(4 * np.mean(medians)))}
    assert f"| Answers | {len(medians)} |" in report.text


def test_layers_under_other_blocks_are_counted_and_not_mixed_in(runs, folder, tmp_path):
    run_on(folder, tmp_path, limit=10, torch_random_seed=2)
    for seed, blocks in (("1234", "0,2"), ("2", "1")):
        assert main(["study", "layers", str(runs), "--seeds", seed, "--blocks", blocks]) == 0
    report = Report(tmp_path / "out", runs)
    assert {row["block"] for row in report.rows("layers")} == {"0", "2"}
    assert "others were studied with other blocks" in report.text


def test_a_study_passes_over_a_run_of_ranked_options(runs, folder, tmp_path):
    bench = Bench(tmp_path)
    bench(folder, bench.task("pick", **PICK, metric_list=[{"metric": "acc"}]))
    assert main(["study", "padding", str(runs), "--limit", "3"]) == 0
    assert len(load_runs(runs)) == 2
    assert Report(tmp_path / "out", runs).rows("padding")
