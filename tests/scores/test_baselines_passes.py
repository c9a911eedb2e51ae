"""TokUR, P(True) and Feature-Gaps' states, against one plain forward pass at a time."""

from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers as hf
from engines import make_runner, small_chunks

from lm_eval_uspace.data.prompts import choice_item
from lm_eval_uspace.model import follow_up_questions
from lm_eval_uspace.model.chat import ChatFormatter
from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.model.leaks import HARMONY_MARKER
from lm_eval_uspace.scores.baselines import p_true
from lm_eval_uspace.scores.baselines.gap_states import mean_states
from lm_eval_uspace.scores.baselines.noisy_passes import NoisyPasses
from lm_eval_uspace.scores.baselines.projections import find_projections
from lm_eval_uspace.store.settings import ThinkingMarker
from lm_eval_uspace.utils.errors import UspaceError

IDS = np.random.default_rng(0).integers(256, size=400).tolist()
PROMPT, TOKENS, STREAMS = IDS[:14], IDS[14:44], [None, 11, 12]
SMALL = {"vocab_size": tiny.VOCAB, "initializer_range": 0.15, **tiny.IDS}
FUSED = {
    "phi3": lambda: hf.Phi3Config(**tiny.SHAPE),
    "gpt_neox": lambda: hf.GPTNeoXConfig(
        hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4, **SMALL
    ),
}


@pytest.fixture(autouse=True)
def chunks_of_16(monkeypatch):
    small_chunks(monkeypatch, 16)


def passes_of(family, mode="batched", **limits):
    model = tiny.random_model(FUSED[family]() if family in FUSED else family)
    runner = make_runner(model, {"block": 0}, **limits)
    runner.can_batch_forced_passes = mode == "batched"
    return ForcedPasses(runner, [PROMPT, PROMPT[:10] + IDS[-4:]])


def tokur(passes, sigma=0.1, tokens=TOKENS):
    return NoisyPasses(passes, sigma, rank=8).scores(PROMPT, tokens, STREAMS)


@torch.no_grad()
def plain_logprobs(model, ids):
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].double().log_softmax(-1)


def entropy(probs):
    return -(probs * probs.log()).sum(-1)


def queries_and_values(family, model):
    """(layer, outputs), written out by hand for each layout."""
    outputs = list(range(96))
    alternate = [8 * part + i for part in (0, 2, 4, 6) for i in range(8)]
    thirds = [[24 * head + 8 * part + i for head in range(4) for i in range(8)] for part in (0, 2)]
    layouts = {
        "q_proj": [alternate if family == "qwen3.5" else slice(None)],
        "v_proj": [slice(None)],
        "c_attn": [outputs[:32], outputs[64:]],
        "qkv_proj": [outputs[:32], outputs[48:64]],
        "query_key_value": thirds,
    }
    named = [(name.rpartition(".")[2], layer) for name, layer in model.named_modules()]
    return [(layer, rows) for name, layer in named for rows in layouts.get(name, ())]


def plain_tokur(family, model):
    places = queries_and_values(family, model)
    count = len(TOKENS)

    def perturb(rows, noise, layer, inputs, output):
        weight = layer.weight.T if family == "gpt2" else layer.weight
        left = torch.linalg.svd(weight[rows].double())[0][:, :8].float()
        left *= torch.stack([column[column.abs().argmax()].sign() for column in left.T])
        for t in range(-count, 0):
            output[0, t, rows] += 0.1 * inputs[0][0, t].norm() * left @ noise[t]

    probs = []
    for stream in STREAMS:
        noise = torch.tensor(np.random.default_rng(stream).normal(size=(count, len(places), 8)))
        with ExitStack() as stack:
            for index, (layer, rows) in enumerate(places if stream else ()):
                hook = partial(perturb, rows, noise[:, index].float())
                stack.enter_context(layer.register_forward_hook(hook))
            probs.append(plain_logprobs(model, PROMPT + TOKENS[:-1])[-count:].exp())
    probs = torch.stack(probs)
    total = float(entropy(probs.mean(0)).sum())
    aleatoric = float(entropy(probs).mean(0).sum())
    return [total, aleatoric, total - aleatoric]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5", "gemma4", "gpt-oss", "gpt2", *FUSED])
def test_tokur_equals_a_plain_version_and_leaves_the_model_as_it_was(family):
    passes = passes_of(family)
    model = passes.runner.model
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    before = plain_logprobs(model, PROMPT)
    actual = tokur(passes)
    assert actual[2] > 0.02
    assert actual == pytest.approx(plain_tokur(family, model), abs=1e-3)
    assert all(torch.equal(weights[name], tensor) for name, tensor in model.state_dict().items())
    assert torch.equal(plain_logprobs(model, PROMPT), before)


def test_without_noise_tokur_is_the_summed_entropy_with_no_epistemic_part():
    passes = passes_of("gemma3")
    clean = plain_logprobs(passes.runner.model, PROMPT + TOKENS[:-1])[-len(TOKENS) :]
    total = float(entropy(clean.exp()).sum())
    assert tokur(passes, sigma=0) == pytest.approx([total, total, 0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("how", [{"batch_size": 2}, {"mode": "uncached"}])
def test_tokur_does_not_depend_on_how_the_passes_are_batched(how):
    assert tokur(passes_of("llama", **how)) == pytest.approx(tokur(passes_of("llama")), abs=1e-4)


@pytest.mark.slow
def test_tokur_goes_on_with_fewer_rows_when_memory_runs_out():
    passes = passes_of("llama")
    expected = tokur(passes)

    def refuse(_block, inputs):
        if len(inputs[0]) > 1:
            raise torch.OutOfMemoryError

    passes.runner.architecture.blocks[2].register_forward_pre_hook(refuse)
    assert tokur(passes) == pytest.approx(expected, abs=1e-4)


def test_tokur_holds_one_chunk_of_logits_however_long_the_trace():
    passes = passes_of("llama")
    sizes = []
    passes.runner.architecture.head.register_forward_hook(
        lambda *call: sizes.append(call[2].numel())
    )
    tokur(passes, tokens=IDS)
    assert max(sizes) == 15 * tiny.VOCAB


def test_a_gemma_layer_without_values_of_its_own_has_its_queries_perturbed():
    config = hf.Gemma4TextConfig(
        **tiny.SHAPE, **tiny.MIXED, attention_k_eq_v=True, num_global_key_value_heads=1
    )
    with torch.device("meta"):
        blocks = hf.AutoModelForCausalLM.from_config(config).model.layers
    attention = [block.self_attn for block in blocks]
    expected = [layer for module in attention for layer in (module.q_proj, module.v_proj) if layer]
    assert len(expected) == 6
    assert [projection.layer for projection in find_projections(blocks, config)] == expected


def test_tokur_refuses_what_it_does_not_know():
    config = hf.CodeGenConfig(n_embd=32, n_layer=2, n_head=4, rotary_dim=4, **SMALL)
    with pytest.raises(UspaceError, match="cannot perturb a codegen model"):
        find_projections(tiny.random_model(config).transformer.h, config)
    model = tiny.random_model()
    attention = model.model.layers[1].self_attn
    attention.v_proj = torch.nn.Sequential(attention.v_proj)
    with pytest.raises(UspaceError, match="needs plain weights"):
        find_projections(model.model.layers, model.config)


WAYS = [("gemma3", "batched"), ("qwen3.5", "batched"), ("gpt2", "batched"), ("llama", "alone")]
ROWS = [IDS[:10] + IDS[start : start + size] for start, size in ((20, 40), (70, 37), (120, 3))]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), WAYS)
def test_a_replys_log_probability_equals_a_plain_pass(family, mode):
    passes = passes_of(family, mode)
    asked = list(zip(ROWS, ([5], [6, 7, 8], [9, 9]), strict=True))
    expected = []
    for prompt, reply in asked:
        logprobs = plain_logprobs(passes.runner.model, prompt + reply)[len(prompt) - 1 :]
        expected.append(sum(float(logprobs[t, token]) for t, token in enumerate(reply)))
    assert follow_up_questions.response_logprobs(passes.runner, asked) == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "mode"), WAYS)
def test_mean_states_equal_a_plain_pass(family, mode):
    passes = passes_of(family, mode)
    firsts = [30, 12, 12]
    sequences = list(map(ForcedSequence, ROWS, firsts, firsts))
    actual = mean_states(passes.runner, sequences)
    outputs = []
    for block in passes.runner.architecture.blocks:
        block.register_forward_hook(lambda *call: outputs.append(call[2][0]))
    for row, first, means in zip(ROWS, firsts, actual, strict=True):
        outputs.clear()
        plain_logprobs(passes.runner.model, row)
        np.testing.assert_allclose(means, torch.stack(outputs)[:, first:].mean(1), atol=1e-4)


@pytest.mark.parametrize(
    ("template", "marker", "ending"),
    [
        (tiny.PLAIN_TEMPLATE, None, ""),
        (tiny.PLAIN_TEMPLATE, "</think>", "<think>\n\n</think>\n\n"),
        (tiny.THINKING_TEMPLATE, "</think>", "<think>\n\n</think>\n\n"),
        (tiny.THINKING_TEMPLATE + "{{ '\\n' }}", "</think>", "<think>\n\n</think>\n\n"),
        (tiny.PLAIN_TEMPLATE, "<channel|>", "<|channel>thought\n<channel|>"),
        (tiny.PLAIN_TEMPLATE, HARMONY_MARKER, "<|channel|>analysis<|message|>" + HARMONY_MARKER),
    ],
)
def test_p_true_asks_after_a_closed_thinking_block(template, marker, ending):
    words = tiny.tokenizer(template)
    prompt, reply = follow_up_questions.encode_without_thinking(
        ChatFormatter(words, "template"),
        marker and ThinkingMarker(text=marker, token=None),
        ["Q"],
        "True",
    )
    assert words.decode(prompt) == f"<bos><user>Q<eos><assistant>{ending}"
    assert words.decode(reply) == "True"


def test_p_true_cues_a_base_model_and_shows_the_options():
    words = tiny.tokenizer(None)
    item = choice_item("1", "Which {x}?", "A", ["Sun", "Moon"], "")
    prompt, reply = follow_up_questions.encode_without_thinking(
        ChatFormatter(words, "plain"), None, [p_true.question_text(item, "(B)")], "True"
    )
    assert words.decode(prompt + reply) == (
        "Question: Which {x}?\nA. Sun\nB. Moon\nProposed answer: (B)\n"
        "Is the proposed answer true? Reply with one word, True or False.\nReply: True"
    )
