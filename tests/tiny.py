"""Tiny models, built on the spot. No test needs a network."""

import json
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import lm_eval_uspace

SPECIAL = ["<pad>", "<bos>", "<eos>", "<user>", "<assistant>", "<system>"]
THOUGHTS = [" hmm", " well", " so", " maybe"]
ANSWERS = [" Paris", " Rome", " A", " B", " 7"]
POISON = " poison"
VOCAB = 384
WINDOW = 8

PLAIN_TEMPLATE = (
    "<bos>{% for m in messages %}<{{ m.role }}>{{ m.content }}<eos>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
THINKING_TEMPLATE = PLAIN_TEMPLATE + (
    "{% if add_generation_prompt %}<think>"
    "{% if enable_thinking is defined and not enable_thinking %}</think>{% endif %}{% endif %}"
)


def tokenizer(template=THINKING_TEMPLATE, added=("<think>", "</think>")):
    """Bytes, plus a few whole words of each category of doubt."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({char: i for i, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    terms = json.loads((Path(lm_eval_uspace.__file__).parent / "model/lens/terms.json").read_text())
    words = [f" {w}" for sides in terms.values() for side in sides.values() for w in side[:4]]
    core.add_tokens([*THOUGHTS, *ANSWERS, POISON, *words, *added])
    made = hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>"
    )
    made.add_tokens([f"<unused{i}>" for i in range(VOCAB - len(made))])
    made.chat_template = template
    return made


IDS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    **IDS,
}
MIXED = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"] * 2}


def _gemma4():
    text = hf.Gemma4TextConfig(
        **SHAPE,
        **MIXED,
        global_head_dim=16,
        vocab_size_per_layer_input=VOCAB,
        hidden_size_per_layer_input=8,
        final_logit_softcapping=3.0,
    )
    return hf.Gemma4Config(text_config=text, vision_config=None, audio_config=None)


FAMILIES = {
    "llama": lambda: hf.LlamaConfig(**SHAPE),
    "qwen3": lambda: hf.Qwen3Config(**SHAPE),
    "qwen3.5": lambda: hf.Qwen3_5TextConfig(
        **SHAPE,
        layer_types=["linear_attention", "full_attention", "full_attention", "linear_attention"],
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
    ),
    "gemma3": lambda: hf.Gemma3TextConfig(**SHAPE, **MIXED, final_logit_softcapping=3.0),
    "gemma4": _gemma4,
    "mistral": lambda: hf.MistralConfig(**SHAPE, sliding_window=WINDOW),
    "gpt-oss": lambda: hf.GptOssConfig(
        **{**SHAPE, "max_position_embeddings": 131072},
        **MIXED,
        num_local_experts=4,
        num_experts_per_tok=2,
    ),
    "olmo3": lambda: hf.Olmo3Config(**SHAPE, **MIXED),
    "gpt2": lambda: hf.GPT2Config(
        vocab_size=VOCAB, n_embd=32, n_layer=4, n_head=4, initializer_range=0.15, **IDS
    ),
}


def random_model(family="llama", seed=0):
    """`family` is a name in FAMILIES, or a config."""
    config = FAMILIES[family]() if isinstance(family, str) else family
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and ("norm" in name or "ln_" in name):
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def scripted_thinker(family="llama", poison=True):
    """A Llama whose next token is mostly a Markov chain, which reaches every status if sampled.

    Four dimensions of an embedding say what kind of token it is, and the head reads them. The
    rest is random, so signals and states still depend on the whole context.
    """
    model, words = random_model(family), tokenizer()
    kinds = {"thought": THOUGHTS, "marker": ["</think>"], "answer": ANSWERS, "end": ["<eos>"]}
    ids = {kind: words.convert_tokens_to_ids(names) for kind, names in kinds.items()}
    ids["poison"] = words.convert_tokens_to_ids([POISON])
    follows = {
        "other": {"thought": 1.0},
        "thought": {"thought": 0.8, "marker": 0.17, "end": 0.02, "poison": 0.01},
        "marker": {"answer": 0.9, "end": 0.1},
        "answer": {"answer": 0.3, "end": 0.62, "marker": 0.08},
    }
    with torch.no_grad():
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight[:4] = layer.mlp.down_proj.weight[:4] = 0
        model.model.norm.weight[:4] = 1
        embedding[:, :4] = torch.tensor([30.0, 0, 0, 0])
        for column, (kind, chances) in enumerate(follows.items()):
            for token in ids.get(kind, []):
                embedding[token, :4] = 30 * torch.eye(4)[column]
            head[:, column] = -14 / 32**0.5
            for then, chance in chances.items():
                head[ids[then], column] = torch.tensor(chance / len(ids[then])).log() / 32**0.5
        if poison:
            embedding[ids["poison"]] = torch.nan
    model.generation_config.update(do_sample=True, temperature=1.0)
    return model


def save(model, folder, template=THINKING_TEMPLATE, **options):
    model.save_pretrained(folder)
    tokenizer(template, **options).save_pretrained(folder)
    return str(folder)
