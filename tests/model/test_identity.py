"""A run holds the answers of the weights that it names, and of no others."""

import hashlib
import shutil
from pathlib import Path

import lm_eval
import numpy as np
import peft
import plain
import pytest
import tiny
import torch
from driving import evaluate
from lm_eval.tasks import TaskManager
from model.test_adapters import adapt, lora

from lm_eval_uspace import UspaceError, load_model, load_runs
from lm_eval_uspace.harness.local_model import UspaceHF
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.utils.files import bundled_folder, digest, file_digest


@pytest.fixture
def args(tmp_path):
    (corpus := tmp_path / "corpus").write_text("Enough text for one passage of a fit.")
    return {"corpus": str(corpus), "max_gen_toks": 4, "run_dir": str(tmp_path / "runs")}


def run_of(lm):
    """The folder that one more evaluation of this very object uses."""
    manager = TaskManager(include_path=bundled_folder("tasks"), include_defaults=False)
    results = lm_eval.simple_evaluate(lm, tasks=["uspace_demo"], limit=2, task_manager=manager)
    (used,) = results["config"]["uspace_runs"]
    return load_runs(used["folder"])[0]


def assert_is_of(run, model):
    for trace in run.traces():
        plain.assert_trace_matches(trace, model, run.block, run.basis)


def train(model):
    """Through `data`, which leaves no mark on the parameter."""
    model.train().model.layers[3].mlp.up_proj.weight.data += 0.1


def test_untouched_weights_keep_the_hash_of_release_0_1(thinker):
    files = [Path(thinker, name).read_bytes() for name in ("model.safetensors", "config.json")]
    then = digest([digest([hashlib.sha256(data).hexdigest() for data in files])])
    assert ModelSpec(thinker).identity.weights_sha256 == then


@pytest.mark.slow
def test_an_adapter_saved_into_the_models_folder_is_another_model(random_thinker, args, tmp_path):
    folder = shutil.copytree(random_thinker, tmp_path / "model").as_posix()
    base = run_of(UspaceHF(folder, **args))
    merged = adapt(folder, lora(target_modules="all-linear"), folder).merge_and_unload()
    adapted = run_of(UspaceHF(folder, **args))
    assert_is_of(adapted, merged)
    assert not np.allclose(adapted.basis, base.basis, atol=1e-3)
    for path in Path(folder).glob("adapter_*"):
        path.unlink()
    assert run_of(UspaceHF(folder, **args)).path == base.path


def test_an_overwritten_file_in_the_hubs_cache_has_another_hash(tmp_path):
    name = hashlib.sha256(b"weights").hexdigest()
    (tmp_path / "blobs").mkdir()
    (blob := tmp_path / "blobs" / name).write_bytes(b"weights")
    assert file_digest(blob) == name
    blob.write_bytes(b"trained")
    assert file_digest(blob) == hashlib.sha256(b"trained").hexdigest()


@pytest.mark.slow
@pytest.mark.parametrize("in_memory", [True, False])
def test_one_object_that_is_evaluated_again_after_training(in_memory, args, tmp_path):
    model = tiny.random_model()
    folder = tiny.save(model, tmp_path / "model")
    lm = UspaceHF(model if in_memory else folder, tokenizer=folder, **args)
    before = run_of(lm)
    assert run_of(lm).path == before.path
    train(model)
    model.save_pretrained(folder)
    after = run_of(lm)
    assert_is_of(after, model.eval())
    assert not np.allclose(after.basis, before.basis, atol=1e-3)


def test_ask_follows_a_model_that_is_trained_between_two_calls(args):
    weights = tiny.random_model()
    model = load_model(weights, tokenizer=tiny.tokenizer(), **args)
    before = model.basis
    train(weights)
    plain.assert_trace_matches(model.ask("Why?").trace, weights, model.block, model.basis)
    assert not np.allclose(model.basis, before, atol=1e-3)


@pytest.mark.slow
def test_an_adapter_that_is_switched_off_in_memory_is_another_model(random_thinker, args, tmp_path):
    model = adapt(random_thinker, lora(target_modules="all-linear"), tmp_path / "adapter")
    lm = UspaceHF(model, tokenizer=random_thinker, **args)
    on = run_of(lm)
    with model.disable_adapter():
        assert_is_of(run_of(lm), tiny.random_model())
    assert run_of(lm).path == on.path
    assert isinstance(model, peft.PeftModel)


def test_weights_that_change_between_hashing_and_loading_are_refused(tmp_path):
    model = tiny.random_model()
    recorder = Recorder(pretrained=tiny.save(model, tmp_path))
    assert recorder.spec.identity
    train(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(UspaceError, match="changed during this command"):
        _ = recorder.loaded


@pytest.mark.slow
def test_an_edit_of_a_models_own_code_is_another_model(args, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    model = tiny.random_model()
    model.config.auto_map = {"AutoModelForCausalLM": "own.Own"}
    folder, paths = tiny.save(model, tmp_path / "model"), []
    code = "from transformers import LlamaForCausalLM\n\nclass Own(LlamaForCausalLM):\n    x = "
    for value in "1121":
        Path(folder, "own.py").write_text(code + value)
        paths.append(run_of(UspaceHF(folder, trust_remote_code=True, **args)).path)
    assert paths[0] == paths[1] == paths[3] != paths[2]


@pytest.mark.slow
def test_an_adapter_under_the_base_models_lens_gets_a_warning(random_thinker, tmp_path, caplog):
    adapt(random_thinker, lora(), tmp_path / "adapter")
    torch.save({"J": {2: torch.eye(32)}}, tmp_path / "lens.pt")
    lens = {"lens": str(tmp_path / "lens.pt")}
    for more, warned in (({}, False), ({"peft": str(tmp_path / "adapter")}, True)):
        evaluate(random_thinker, tmp_path / "runs", limit=1, model_args=lens | more)
        assert ("changes its Jacobian" in caplog.text) == warned
