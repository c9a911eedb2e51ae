"""Build the tiny model for `uspace smoke`: `python -m lm_eval_uspace.cli.smoke_model FOLDER`.

The model is a real Llama that needs no download and no training. Some of its weights are set by
hand so that it acts as a Markov chain: it thinks for a random number of tokens, writes the marker,
answers A or B, and stops. The other weights are random, which gives the scores some variety.
"""

import json
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from lm_eval_uspace.utils.files import bundled_folder

CHAT_TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}<think>"
HIDDEN_SIZE = 32
TOKENS_BY_KIND = {
    "thought": [" hmm", " so"],
    "marker": ["</think>"],
    "answer": [" A", " B"],
    "end": ["<end>"],
}
TRANSITIONS = {
    "thought": {"thought": 0.9, "marker": 0.1},
    "marker": {"answer": 1.0},
    "answer": {"end": 1.0},
}
"""After a token of each kind, the probability of each next kind. Other tokens act as thoughts."""
KIND_MAGNITUDE = 30
"""The value that flags a token's kind in its embedding. It dwarfs the random dimensions."""
UNLIKELY_LOGIT = -20
"""The logit of every token that `TRANSITIONS` does not allow next."""
WORDS_PER_LIST = 3
"""How many words of each list of anchors or poles become tokens, so that a basis can be made."""


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Build a tokenizer with a token for each byte, the model's words, and some of the basis's."""
    byte_symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(byte_symbols)}
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )

    new_tokens = ["<think>"]
    # The kind "end" is left out, since `eos_token` has added its token already.
    for kind in ("thought", "marker", "answer"):
        new_tokens += TOKENS_BY_KIND[kind]
    # This file has, for each kind of doubt, a list of anchors and a list of poles.
    terms = json.loads((bundled_folder("model") / "lens" / "terms.json").read_bytes())
    for word_lists in terms.values():
        for words in word_lists.values():
            new_tokens += [f" {word}" for word in words[:WORDS_PER_LIST]]
    tokenizer.add_tokens(new_tokens)
    return tokenizer


def make_model(tokenizer: PreTrainedTokenizerFast) -> LlamaForCausalLM:
    """Build a random Llama, and set the weights that make it follow `TRANSITIONS`."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=HIDDEN_SIZE,
        intermediate_size=HIDDEN_SIZE,
        num_attention_heads=2,
        num_hidden_layers=3,
        initializer_range=0.1,
    )
    config.bos_token_id = None
    config.eos_token_id = tokenizer.eos_token_id
    model = LlamaForCausalLM(config)
    _set_transition_weights(model, tokenizer)
    model.generation_config.update(do_sample=True, temperature=1.0)
    return model


@torch.no_grad()
def _set_transition_weights(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    """Make the next token's distribution depend mainly on the kind of the current token.

    The first hidden dimensions hold a one-hot code of the current token's kind, with one dimension
    for each key of `TRANSITIONS`. The output head maps that code to the next token's logits.
    """
    n_kinds = len(TRANSITIONS)
    ids = {kind: tokenizer.convert_tokens_to_ids(words) for kind, words in TOKENS_BY_KIND.items()}
    embedding = model.model.embed_tokens.weight  # [vocabulary, hidden size]
    head = model.lm_head.weight  # [vocabulary, hidden size]

    # No block writes to the code's dimensions, so the code reaches the head unchanged.
    for block in model.model.layers:
        block.self_attn.o_proj.weight[:n_kinds] = 0
        block.mlp.down_proj.weight[:n_kinds] = 0

    codes = KIND_MAGNITUDE * torch.eye(n_kinds)
    embedding[:, :n_kinds] = codes[0]  # Every token is a thought, unless the loop says otherwise.
    # The final RMS norm turns the one large dimension into about sqrt(hidden size). Dividing the
    # head's weights by that makes each logit the value that is written here.
    scale = HIDDEN_SIZE**0.5
    for dimension, (kind, next_kinds) in enumerate(TRANSITIONS.items()):
        embedding[ids[kind], :n_kinds] = codes[dimension]
        head[:, dimension] = UNLIKELY_LOGIT / scale
        for next_kind, probability in next_kinds.items():
            # The tokens of one kind share that kind's probability equally.
            token_probability = torch.tensor(probability / len(ids[next_kind]))
            head[ids[next_kind], dimension] = token_probability.log() / scale


def main() -> None:
    """Save the tokenizer and the model to the folder that the command line names."""
    folder = Path(sys.argv[1])
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    make_model(tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    main()
