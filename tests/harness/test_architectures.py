"""Less common architectures run from end to end, and their signals equal a plain forward pass."""

import plain
import pytest
import tiny
import transformers as hf
from driving import evaluate

from lm_eval_uspace import load_runs

pytestmark = pytest.mark.slow

SMALL = {"vocab_size": tiny.VOCAB, "hidden_size": 32, "num_hidden_layers": 4, **tiny.IDS}
WITHOUT_HEAD_DIM = {name: value for name, value in tiny.SHAPE.items() if name != "head_dim"}
ARCHITECTURES = {
    "bloom": lambda: hf.BloomConfig(**SMALL, n_head=4, initializer_range=0.15),
    "deepseek-v3": lambda: hf.DeepseekV3Config(
        **{**WITHOUT_HEAD_DIM, "num_key_value_heads": 4},
        moe_intermediate_size=16,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        kv_lora_rank=8,
        q_lora_rank=8,
        qk_rope_head_dim=4,
        qk_nope_head_dim=4,
        v_head_dim=8,
    ),
    "falcon-h1": lambda: hf.FalconH1Config(
        **tiny.SHAPE, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=16
    ),
    "lfm2": lambda: hf.Lfm2Config(**WITHOUT_HEAD_DIM, layer_types=["conv", "full_attention"] * 2),
    "llama4": lambda: hf.Llama4TextConfig(
        **tiny.SHAPE, intermediate_size_mlp=48, num_local_experts=2, attention_chunk_size=16
    ),
    "mamba": lambda: hf.MambaConfig(**SMALL, state_size=4),
    "mixtral": lambda: hf.MixtralConfig(**tiny.SHAPE, num_local_experts=4),
    "opt": lambda: hf.OPTConfig(**SMALL, ffn_dim=48, num_attention_heads=4, init_std=0.15),
    "phi3": lambda: hf.Phi3Config(**WITHOUT_HEAD_DIM),
    "rwkv": lambda: hf.RwkvConfig(**SMALL, rescale_every=0),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_run_records_the_signals_of_a_plain_pass(name, tmp_path):
    model = tiny.random_model(ARCHITECTURES[name]())
    folder = tiny.save(model, tmp_path / "model")
    evaluate(folder, tmp_path / "runs", limit=4, model_args={"thinking": False})
    (run,) = load_runs(tmp_path / "runs")
    traces = list(run.traces())
    assert len(traces) == 4
    # `plain` expects `hidden_states` to start with the embeddings, which these two models omit.
    block = run.block - 1 if name in ("mamba", "rwkv") else run.block
    for trace in traces:
        plain.assert_trace_matches(trace, model, block, run.basis)
