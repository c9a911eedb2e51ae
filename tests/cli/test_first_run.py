"""What a first run on a large model meets: its arguments, its tokenizer, and a trial."""

import base64
import json
import logging
import shutil
from pathlib import Path

import numpy as np
import peft
import plain
import pytest
import tiny
import transformers as hf
from driving import assert_same_traces, evaluate, traces_by_id
from forks import run_forked
from made_runs import Report
from model.test_adapters import adapt, lora
from places import TESTS

from lm_eval_uspace import UspaceError, load_model, load_runs, score
from lm_eval_uspace.cli import main
from lm_eval_uspace.model import internals
from lm_eval_uspace.model import tokenizer as tokenizer_module
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.lens.basis import BasisMaker
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.local import LocalSource

PIN = "ab" * 20


def refuse(*_args, **_options):
    pytest.fail("this work was not needed")


@pytest.mark.slow
def test_lens_off_needs_no_basis_and_a_lens_can_follow(thinker, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    runs = tmp_path / "runs"
    with monkeypatch.context() as patch:
        patch.setattr(BasisMaker, "__init__", refuse)
        results = evaluate(thinker, runs, limit=40, model_args={"lens": "off"})["results"]
        reply = load_model(thinker, lens="off").ask("Why?", max_gen_toks=8)
    names = {key.partition(",")[2] for key in results["uspace_demo"] if key.startswith("auroc,")}
    assert len(names) == 7
    assert "There is no a_cone, ulens: lens=off" in caplog.text
    assert not {"a_cone", "ulens"} & {*names, *reply.scores}
    assert "<span" in reply._repr_html_()
    (off,) = load_runs(runs)
    report = Report(tmp_path / "report", off.path)
    assert off.basis is None
    assert "lens=off" in report.text
    assert report.rows("metrics", score="think_entropy")
    assert not report.rows("metrics", score="ulens")
    assert main(["score", str(off.path), "--add", "p_true", "--limit", "2"]) == 0

    evaluate(thinker, tmp_path / "direct", limit=40)
    with monkeypatch.context() as patch:
        patch.setattr(ModelRunner, "forward", refuse)
        folder = evaluate(thinker, runs, limit=40)["config"]["uspace_runs"][0]["folder"]
        evaluate(thinker, tmp_path / "direct", limit=40, model_args={"lens": "off"})
    direct = next(run for run in load_runs(tmp_path / "direct") if run.basis is not None)
    expected = traces_by_id(direct.path)
    for item_id, trace in traces_by_id(folder).items():
        assert score(trace) == pytest.approx(score(expected[item_id]), abs=1e-5, nan_ok=True)


def test_a_profile_may_say_lens_off_as_yaml_reads_it(thinker, tmp_path):
    (tmp_path / "p.yaml").write_text("lens: off")
    assert ModelSpec(thinker, profile=str(tmp_path / "p.yaml")).options.lens == "off"


@pytest.mark.slow
def test_check_run_tries_a_few_items_and_leaves_nothing(thinker, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("lm_eval_uspace.cli.trial.TRIAL_BUDGET", 6)
    assert main(["check", thinker, "--run", "--limit", "12"]) == 0
    output = capsys.readouterr().out.partition("\nTrial\n")[2]
    for part in ("truncated", "shorter budget", "on 12 answers", "GB", "at most 128", "none"):
        assert part in output
    assert "; tokur " in output
    assert "305 items" in output
    assert not list(tmp_path.iterdir())


def test_check_names_missing_kernels(tmp_path, capsys):
    assert main(["check", tiny.save(tiny.random_model("qwen3.5"), tmp_path)]) == 0
    assert "fla, causal_conv1d" in capsys.readouterr().out


def on_hub(cache, name, folder, commit, branch="main"):
    root = cache / f"models--{name.replace('/', '--')}"
    shutil.copytree(folder, root / "snapshots" / commit)
    (root / "refs").mkdir(exist_ok=True)
    (root / "refs" / branch).write_text(commit)


@pytest.mark.slow
def test_a_profiles_revision_pins_only_the_base_model(random_thinker, tmp_path, monkeypatch):
    hub = tmp_path / "hub"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub))
    adapt(random_thinker, lora(), tmp_path / "adapter")
    on_hub(hub, "lab/base", random_thinker, PIN, branch="other")
    on_hub(hub, "lab/adapter", tmp_path / "adapter", "cd" * 20)
    on_hub(hub, "lab/words", random_thinker, "ef" * 20)
    (tmp_path / "p.yaml").write_text(f"model: lab/base\nrevision: {PIN}\nlens: off")
    args = {"profile": str(tmp_path / "p.yaml"), "peft": "lab/adapter", "tokenizer": "lab/words"}
    evaluate("lab/base", tmp_path / "pinned", limit=3, model_args=args)
    local = {"peft": str(tmp_path / "adapter"), "lens": "off"}
    evaluate(random_thinker, tmp_path / "local", limit=3, model_args=local)
    assert_same_traces(traces_by_id(tmp_path / "pinned"), traces_by_id(tmp_path / "local"))
    assert isinstance(load_model("lab/base", **args).source.recorder.loaded.model, peft.PeftModel)


def test_the_weights_load_from_cache_dir_with_the_tokenizers_own_revision(random_thinker, tmp_path):
    on_hub(tmp_path, "lab/base", random_thinker, PIN)
    tiny.save(tiny.random_model(), tmp_path / "later", tiny.PLAIN_TEMPLATE)
    on_hub(tmp_path, "lab/base", tmp_path / "later", "cd" * 20, branch="later")
    model = load_model("lab/base", cache_dir=tmp_path, tokenizer_revision="later", lens="off")
    assert model.source.recorder.spec.tokenizer.chat_template == tiny.PLAIN_TEMPLATE
    assert model.source.recorder.loaded.tokenizer.chat_template == tiny.PLAIN_TEMPLATE


@pytest.mark.parametrize("name", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_arguments_name_the_fix(name, thinker):
    with pytest.raises(UspaceError, match=f"{name}.*BitsAndBytesConfig"):
        LocalSource(thinker, **{name: True})


def test_think_end_token_in_gen_kwargs_points_to_model_args(thinker, tmp_path):
    with pytest.raises(UspaceError, match="think_end_token.*--model_args"):
        evaluate(thinker, tmp_path, gen_kwargs={"think_end_token": "</think>"})


def write_tekken(folder):
    encoded = (base64.b64encode(bytes([i])).decode() for i in range(256))
    vocab = [
        {"rank": i, "token_bytes": token, "token_str": None} for i, token in enumerate(encoded)
    ]
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 384, "default_num_special_tokens": 128}
    config = {"pattern": r"\s*\S+|\s+", "version": "v3", **sizes}
    Path(folder, "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab}))


def test_a_mistral_instruct_model_is_asked_through_its_template(tmp_path):
    folder = tiny.save(tiny.random_model("mistral"), tmp_path, tiny.PLAIN_TEMPLATE)
    write_tekken(folder)
    assert "MistralCommon" in type(hf.AutoTokenizer.from_pretrained(folder)).__name__
    trace = load_model(folder, lens="off").ask("Why?", max_gen_toks=4).trace
    assert tiny.tokenizer().decode(trace.prompt_ids) == "<bos><user>Why?<eos><assistant>"


@pytest.mark.parametrize("kind", [TypeError, ImportError])
def test_without_mistral_common_the_error_names_the_extra(kind, tmp_path, monkeypatch):
    def fail(*_args, **_options):
        raise kind("expected str, not NoneType")

    tiny.random_model("mistral").save_pretrained(tmp_path)
    write_tekken(tmp_path)
    monkeypatch.setattr(tokenizer_module, "is_mistral_common_available", lambda: False)
    monkeypatch.setattr(tokenizer_module.AutoTokenizer, "from_pretrained", fail)
    with pytest.raises(UspaceError, match=r"mistral-common.*\[mistral\]"):
        ModelSpec(str(tmp_path)).chat()


@pytest.mark.slow
def test_mistral3_runs_as_its_text_model(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "head_dim": 8}
    config = hf.Mistral3Config(
        text_config=hf.MistralConfig(**tiny.SHAPE, sliding_window=None),
        vision_config=hf.PixtralVisionConfig(**sizes, num_hidden_layers=4, image_size=32),
        image_token_index=tiny.VOCAB - 1,
    )
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    loaded = load_model(tiny.save(model, tmp_path))
    trace = loaded.ask("Why?", max_gen_toks=9).trace
    plain.assert_trace_matches(trace, model, loaded.block, loaded.basis.astype(np.float64))
    assert loaded.source.recorder.runner.mode == "batched"


def test_an_internal_of_lm_eval_that_is_gone_is_named(monkeypatch):
    internals.require_lm_eval_names(
        internals.LM_EVAL_NAMES_FOR_TASKS | internals.LM_EVAL_NAMES_FOR_LOADING
    )
    monkeypatch.delattr("lm_eval.models.utils.resolve_max_length")
    with pytest.raises(UspaceError, match=r"resolve_max_length.*pip install lm-eval==0.4.13"):
        internals.require_lm_eval_names(internals.LM_EVAL_NAMES_FOR_TASKS)


@pytest.mark.slow
def test_the_gpu_benchmark_passes_its_checks_on_a_cpu():
    script = TESTS.parent / "benchmarks" / "gpu.py"
    output = run_forked(script, "--shape", "small")
    assert output.count("| ok |") == 11
