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
"""Ends each message with `<end>`, and then opens the model's thinking."""
HIDDEN_SIZE = 32
# The tokens that the model generates fall into four groups, which are the Markov chain's states.
TOKENS_BY_GROUP = {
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
"""Maps the current token's group to the probabilities of the next token's group.

The group "end" has no entry, since generation stops there. Every token that is neither the marker
nor an answer acts as a "thought". This includes the tokens of a prompt.
"""
ONE_HOT_MAGNITUDE = 30
"""The embedding entry that marks a token's group has this value, far above the random entries."""
UNLIKELY_LOGIT = -20
"""The logit of every token that `TRANSITIONS` does not allow next."""
WORDS_PER_LIST = 3
"""How many words of each list of anchors or poles get their own token.

The basis can be built only from words that are single tokens.
"""


def make_tokenizer() -> PreTrainedTokenizerFast:
    """Build a tokenizer with tokens for bytes, the model's words, and some anchors and poles."""
    byte_symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {symbol: token_id for token_id, symbol in enumerate(byte_symbols)}
    # Without merges, each byte of a text is one token, except in the words that are added below.
    backend = Tokenizer(models.BPE(vocab=vocabulary, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=CHAT_TEMPLATE
    )

    new_tokens = ["<think>"]
    # The group "end" is left out, since `eos_token` has added its token already.
    for group in ("thought", "marker", "answer"):
        new_tokens += TOKENS_BY_GROUP[group]
    # terms.json maps each category of doubt to two lists of words: its anchors and its poles.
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
    config.bos_token_id = None  # The tokenizer has no start token.
    config.eos_token_id = tokenizer.eos_token_id
    model = LlamaForCausalLM(config)
    _set_transition_weights(model, tokenizer)
    model.generation_config.update(do_sample=True, temperature=1.0)
    return model


@torch.no_grad()
def _set_transition_weights(model: LlamaForCausalLM, tokenizer: PreTrainedTokenizerFast) -> None:
    """Make the next token's distribution depend mainly on the group of the current token.

    The first hidden dimensions hold a one-hot vector for the current token's group, with one
    dimension for each key of `TRANSITIONS`. The output head maps this vector to the next logits.
    """
    one_hot_size = len(TRANSITIONS)  # The group "end" needs no dimension, since nothing follows it.
    token_ids = {
        group: tokenizer.convert_tokens_to_ids(words) for group, words in TOKENS_BY_GROUP.items()
    }
    embedding = model.model.embed_tokens.weight  # [vocabulary, hidden size]
    head = model.lm_head.weight  # [vocabulary, hidden size]

    # Stop the blocks from writing to the one-hot vector, so that it passes through them unchanged.
    for block in model.model.layers:
        block.self_attn.o_proj.weight[:one_hot_size] = 0
        block.mlp.down_proj.weight[:one_hot_size] = 0

    one_hots = ONE_HOT_MAGNITUDE * torch.eye(one_hot_size)
    # Every token first gets the vector of "thought". The loop overwrites the marker and answers.
    thought_dimension = list(TRANSITIONS).index("thought")
    embedding[:, :one_hot_size] = one_hots[thought_dimension]
    # The final RMS norm rescales the hidden state to a length of `scale`. The one-hot entry makes
    # up almost all of that length, so a logit is about `scale` times the head's weight for that
    # entry. Each weight is therefore set to the desired logit divided by `scale`.
    scale = HIDDEN_SIZE**0.5
    for dimension, (group, next_groups) in enumerate(TRANSITIONS.items()):
        embedding[token_ids[group], :one_hot_size] = one_hots[dimension]
        head[:, dimension] = UNLIKELY_LOGIT / scale
        for next_group, probability in next_groups.items():
            # The tokens of one group share that group's probability equally.
            token_probability = torch.tensor(probability / len(token_ids[next_group]))
            head[token_ids[next_group], dimension] = token_probability.log() / scale


def main() -> None:
    """Save the tokenizer and the model to the folder that the command line names."""
    folder = Path(sys.argv[1])
    tokenizer = make_tokenizer()
    tokenizer.save_pretrained(folder)
    make_model(tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    main()
