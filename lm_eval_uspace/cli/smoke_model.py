"""A tiny model that thinks and then answers A or B, built on the spot: smoke_model FOLDER."""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lm_eval_uspace.utils.files import bundled_folder

TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}<think>"
WIDTH = 32
# After each kind of token, how likely each kind is. Any other token is followed as a thought is.
KINDS = {
    "thought": [" hmm", " so"],
    "marker": ["</think>"],
    "answer": [" A", " B"],
    "end": ["<end>"],
}
FOLLOWS = {
    "thought": {"thought": 0.9, "marker": 0.1},
    "marker": {"answer": 1.0},
    "answer": {"end": 1.0},
}


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Bytes, and a few words from each side of each kind of doubt, for the lens."""
    terms = json.loads((bundled_folder("model") / "lens" / "terms.json").read_bytes())
    signs = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE(dict(zip(signs, range(len(signs)), strict=True)), []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    )
    words = [f" {word}" for sides in terms.values() for side in sides.values() for word in side[:3]]
    tokenizer.add_tokens(["<think>", *KINDS["thought"], *KINDS["marker"], *KINDS["answer"], *words])
    return tokenizer


@torch.no_grad()
def make_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    """The first dimensions tell a token's kind, and the head reads them. The rest is random."""
    torch.manual_seed(0)
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=len(tokenizer), num_hidden_layers=3, initializer_range=0.1, **sizes
    )
    config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    model = LlamaForCausalLM(config)
    ids = {kind: tokenizer.convert_tokens_to_ids(words) for kind, words in KINDS.items()}
    embedding, head, used = model.model.embed_tokens.weight, model.lm_head.weight, len(FOLLOWS)
    for block in model.model.layers:
        block.self_attn.o_proj.weight[:used] = block.mlp.down_proj.weight[:used] = 0
    # So large that the final norm leaves about the root of the width there.
    signs = 30 * torch.eye(used)
    embedding[:, :used] = signs[0]
    for column, (kind, chances) in enumerate(FOLLOWS.items()):
        embedding[ids[kind], :used] = signs[column]
        head[:, column] = -20 / WIDTH**0.5
        for then, chance in chances.items():
            head[ids[then], column] = torch.tensor(chance / len(ids[then])).log() / WIDTH**0.5
    model.generation_config.update(do_sample=True, temperature=1.0)
    return model


if __name__ == "__main__":
    made = make_tokenizer()
    made.save_pretrained(Path(sys.argv[1]))
    make_model(made).save_pretrained(Path(sys.argv[1]))
