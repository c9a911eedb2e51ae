"""The bundled run files ask for what the studies that they repeat asked for."""

import pytest
import torch
import transformers as hf
import yaml
from places import TESTS

from lm_eval_uspace.utils.files import bundled_folder


def test_the_replications_file_has_its_seed_and_grading_rule():
    config = yaml.safe_load((bundled_folder("configs") / "qwen3.5-4b.yaml").read_text())
    assert config["model_args"] == {"pretrained": "Qwen/Qwen3.5-4B"}
    assert config["tasks"] == ["uspace"]
    assert config["seed"] == 42
    assert config["metadata"] == {"grading": "paper"}


def test_the_replications_page_counts_the_parameters_of_the_published_shape():
    config = hf.Qwen3_5TextConfig(
        vocab_size=248_320,
        hidden_size=2560,
        intermediate_size=9216,
        num_hidden_layers=32,
        num_attention_heads=16,
        num_key_value_heads=4,
        head_dim=256,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() == pytest.approx(4.21e9, rel=0.002)
    assert config.layer_types.count("full_attention") == 8
    page = (TESTS.parent / "docs/guides/replication.md").read_text(encoding="utf-8")
    assert "4.21 billion" in page
