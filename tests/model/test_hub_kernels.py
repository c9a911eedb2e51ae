"""No model gets kernels from the hub unless the user asks, and then the run says so."""

import pytest
import tiny
import torch
import transformers as hf
from driving import evaluate
from transformers.integrations import hub_kernels

from lm_eval_uspace import UspaceError, load_runs
from lm_eval_uspace.grading.model_judges import ChatJudge
from lm_eval_uspace.model.kernels import no_hub_kernels
from lm_eval_uspace.model.text_model import HelperCheckpoint, HelperModel
from lm_eval_uspace.sources.recorder import Recorder


@pytest.fixture
def switches(monkeypatch):
    """What transformers decides for each model that it loads: with hub kernels or without."""
    decided = []

    def record(_model, use_kernels, *_args, **_options):
        decided.append(use_kernels)

    monkeypatch.setattr(hf.PreTrainedModel, "set_use_kernels", record)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return decided


@pytest.fixture
def downloads(monkeypatch):
    """The kernels whose download is begun."""
    names = []
    monkeypatch.setattr(hub_kernels, "is_kernels_available", lambda: True)
    monkeypatch.setattr(
        hub_kernels, "get_kernel_hub", lambda name, **_: names.append(name), raising=False
    )
    return names


def test_no_model_that_we_load_gets_hub_kernels(random_thinker, switches):
    checkpoint = HelperCheckpoint(random_thinker, "--judge", "float32", "cpu")
    assert Recorder(random_thinker).loaded
    assert ChatJudge(checkpoint).loaded
    assert HelperModel(checkpoint, hf.AutoModel)
    assert switches == [False, False, False]


@pytest.mark.slow
def test_answers_with_hub_kernels_get_a_folder_that_says_so(random_thinker, switches, tmp_path):
    for extra in ({}, {"use_kernels": True}):
        model_args = {"lens": "off", "max_gen_toks": 2, **extra}
        evaluate(random_thinker, tmp_path, limit=1, bootstrap_iters=0, model_args=model_args)
    assert switches == [False, True]
    runs = {run.manifest["provenance"]["hub_kernels"]: run for run in load_runs(tmp_path)}
    assert runs[False].settings.weights.loading == {}
    assert runs[True].settings.weights.loading == {"use_kernels": "True"}


def test_a_request_that_transformers_would_not_follow_is_refused(random_thinker, monkeypatch):
    with pytest.raises(UspaceError, match="use True or False"):
        _ = Recorder(random_thinker, use_kernels="no").loaded
    monkeypatch.setenv("USE_HUB_KERNELS", "NO")
    with pytest.raises(UspaceError, match="contradicts USE_HUB_KERNELS=NO"):
        _ = Recorder(random_thinker, use_kernels=True).loaded


def test_a_layer_that_fetches_its_own_kernel_does_without(downloads, tmp_path, monkeypatch):
    config = hf.RwkvConfig(vocab_size=tiny.VOCAB, hidden_size=32, num_hidden_layers=2)
    folder = tiny.save(tiny.random_model(config), tmp_path)
    downloads.clear()  # On a machine with a GPU, building that model has asked for the kernel.
    for check in ("is_ninja_available", "is_torch_cuda_available", "is_kernels_available"):
        monkeypatch.setattr(f"transformers.models.rwkv.modeling_rwkv.{check}", lambda: True)
    recorder = Recorder(folder)
    assert recorder.spec.meta_model
    assert recorder.loaded
    assert downloads == []
    with pytest.raises(UspaceError, match=r"^\S+ has no weights for rwkv.blocks.2"):
        _ = Recorder(folder, num_hidden_layers=3).loaded
    tiny.random_model(config)
    assert "kernels-community/rwkv" in downloads


def test_a_model_that_needs_a_kernel_is_refused_with_its_name(downloads):
    refusal = pytest.raises(UspaceError, match=r"mine needs the kernel some/kernel.*The remedy")
    with refusal, no_hub_kernels("mine", "The remedy."):
        hub_kernels.get_kernel("some/kernel")
    assert downloads == []


def test_fp8_weights_are_dequantised(tmp_path, caplog, monkeypatch):
    # transformers 5.16 cannot load FP8 weights into a class that has a tensor-parallel plan.
    monkeypatch.setattr(hf.LlamaConfig, "base_model_tp_plan", None)
    model = tiny.random_model()
    stored = model.state_dict()
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = stored[name].to(torch.float8_e4m3fn)
        blocks = [size // 16 for size in stored[name].shape]
        stored[f"{name}_scale_inv"] = torch.full(blocks, 2.0)
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.save_pretrained(tmp_path, state_dict=dict(stored))
    tiny.tokenizer().save_pretrained(tmp_path)
    with caplog.at_level("INFO", logger="lm_eval_uspace"):
        loaded = Recorder(str(tmp_path)).loaded
    assert "fp8 weights are dequantised" in caplog.text
    assert loaded.config.quantization_config["dequantize"]
    name = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(loaded.model.state_dict()[name].float().cpu(), 2 * stored[name].float())
