"""A checkpoint with missing or mismatched weights is refused, and a sound one is not."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers as hf
from model.test_adapters import adapt, lora
from safetensors.torch import load_file, save_file

from lm_eval_uspace import UspaceError
from lm_eval_uspace.grading.model_judges import ChatJudge
from lm_eval_uspace.model.text_model import HelperCheckpoint, HelperModel
from lm_eval_uspace.sources.recorder import Recorder

LOADERS = {
    "model under test": lambda folder: Recorder(folder).loaded,
    "chat judge": lambda folder: ChatJudge(text_checkpoint(folder)).loaded,
    "comparing model": lambda folder: HelperModel(text_checkpoint(folder), hf.AutoModel),
}


def text_checkpoint(folder):
    return HelperCheckpoint(folder, "--judge", "float32", "cpu")


def damage(folder, part, *, shorten=False, file="model.safetensors"):
    """Delete the weights whose names hold `part`, or with `shorten` cut off their first rows."""
    path = Path(folder, file)
    weights = {name: tensor.clone() for name, tensor in load_file(path).items()}
    names = [name for name in weights if part in name]
    assert names
    for name in names:
        if shorten:
            weights[name] = weights[name][1:]
        else:
            del weights[name]
    save_file(weights, path, {"format": "pt"})


@pytest.fixture
def folder(random_thinker, tmp_path):
    return shutil.copytree(random_thinker, tmp_path / "model").as_posix()


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("shorten", "cause"), [(False, "no weights for"), (True, "shapes")])
def test_a_damaged_checkpoint_is_refused_with_the_weights_names(loader, shorten, cause, folder):
    damage(folder, "layers.1.mlp", shorten=shorten)
    with pytest.raises(UspaceError, match=f"{cause}.*1.mlp.down_proj.*1.mlp.gate.*1.mlp.up_proj"):
        LOADERS[loader](folder)


def test_a_long_list_of_names_is_cut(folder):
    damage(folder, ".mlp.")
    with pytest.raises(UspaceError, match="layers.0.mlp.down_proj.weight, .* and 6 more"):
        _ = Recorder(folder).loaded


@pytest.mark.parametrize("part", ["layers.1.block_sparse_moe.experts.3", "experts.3.w1"])
def test_a_missing_expert_is_refused(part, tmp_path):
    config = hf.MixtralConfig(**tiny.SHAPE, num_local_experts=4)
    folder = tiny.save(tiny.random_model(config), tmp_path)
    damage(folder, part)
    with pytest.raises(UspaceError, match="layers.1.mlp.experts"):
        _ = Recorder(folder).loaded


@pytest.mark.slow
@pytest.mark.parametrize("is_beside_the_weights", [False, True])
@pytest.mark.parametrize("fault", ["base", "missing", "mismatched"])
def test_an_adapter_and_its_base_are_both_checked(is_beside_the_weights, fault, folder, tmp_path):
    adapter = folder if is_beside_the_weights else str(tmp_path / "adapter")
    args = {} if is_beside_the_weights else {"peft": adapter}
    adapt(folder, lora(), adapter)
    assert Recorder(folder, **args).loaded
    part = "layers.2.self_attn.q_proj"
    if fault == "base":
        damage(folder, part)
    else:
        damage(adapter, part, shorten=fault == "mismatched", file="adapter_model.safetensors")
    with pytest.raises(UspaceError, match=part):
        _ = Recorder(folder, **args).loaded


def test_a_tied_head_need_not_be_stored(tmp_path):
    model = tiny.random_model(hf.LlamaConfig(**tiny.SHAPE, tie_word_embeddings=True))
    folder = tiny.save(model, tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    assert torch.equal(Recorder(folder).loaded.model.lm_head.weight.cpu(), model.lm_head.weight)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3.5"])
def test_a_multimodal_checkpoint_loads_with_or_without_its_image_encoder(family, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny.FAMILIES[family.replace("mistral3", "mistral")]().to_dict()
    if family == "gemma3":
        config = hf.Gemma3Config(
            text_config=text, vision_config=vision | layers, mm_tokens_per_image=4
        )
    elif family == "mistral3":
        config = hf.Mistral3Config(text_config=text, vision_config=vision | layers)
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
        config = hf.Qwen3_5Config(text_config=text, vision_config=vision)
    folder = tiny.save(hf.AutoModelForImageTextToText.from_config(config), tmp_path)
    assert Recorder(folder).loaded
    damage(folder, "visual" if family == "qwen3.5" else "vision_tower")
    assert Recorder(folder).loaded
    damage(folder, "layers.3.mlp")
    with pytest.raises(UspaceError, match="layers.3.mlp"):
        _ = Recorder(folder).loaded
