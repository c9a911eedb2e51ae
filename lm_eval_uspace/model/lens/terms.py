"""The anchor and pole words of the four kinds of doubt, as tokens of one model.

terms.json holds the words of Braun et al. 2026, drawn from Chen et al. 2018 and Rocklage et al.
2023. "consensus" is on both sides of one category there too.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.store.trace import CATEGORIES
from lm_eval_uspace.utils.errors import UspaceError

SIDES = {"anchors": 1.0, "poles": -1.0}
Words = dict[str, dict[str, list[str]]]


@dataclass(frozen=True)
class TermTokens:
    tokens: list[int]
    """The n distinct tokens."""
    weights: Tensor
    """[4, n] Turns the tokens' directions into mean of anchors minus mean of poles."""
    used: Words
    dropped: Words


def load_terms(tokenizer: Tokenizer, file: str | None) -> TermTokens:
    words = _read(Path(file).expanduser() if file else Path(__file__).with_name("terms.json"))
    every = {word for sides in words.values() for side in sides.values() for word in side}
    token_of = {word: token for word in every if (token := _token(tokenizer, word)) is not None}
    tokens = sorted(set(token_of.values()))
    weights = torch.zeros(len(CATEGORIES), len(tokens), dtype=torch.float64)
    used: Words = {category: {} for category in CATEGORIES}
    dropped: Words = {category: {} for category in CATEGORIES}
    for row, category in enumerate(CATEGORIES):
        for side, sign in SIDES.items():
            kept = used[category][side] = [w for w in words[category][side] if w in token_of]
            dropped[category][side] = [w for w in words[category][side] if w not in token_of]
            if not kept:
                raise UspaceError(
                    f"None of the {side} of {category} is a single token for this model. Pass "
                    "terms=FILE in --model_args, with words that are."
                )
            for word in kept:
                weights[row, tokens.index(token_of[word])] += sign / len(kept)
    return TermTokens(tokens, weights, used, dropped)


def _token(tokenizer: Tokenizer, word: str) -> int | None:
    for text in (" " + word, word):
        ids = tokenizer.encode(text, add_special_tokens=False)
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
            return int(ids[0])
    return None


def _read(path: Path) -> Words:
    shape = '{"ambiguity": {"anchors": ["unclear"], "poles": ["clear"]}, ...}'
    try:
        words = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read the terms in {path} ({error}). Give JSON: {shape}"
        ) from error
    if not isinstance(words, dict) or set(words) != set(CATEGORIES):
        raise UspaceError(f"{path} must have exactly the keys {', '.join(CATEGORIES)}: {shape}")
    for category, sides in words.items():
        if not isinstance(sides, dict) or set(sides) != set(SIDES):
            raise UspaceError(f"{path}: {category} must have anchors and poles: {shape}")
        for side, listed in sides.items():
            if not isinstance(listed, list) or not all(
                isinstance(word, str) and word.strip() for word in listed
            ):
                raise UspaceError(f"{path}: the {side} of {category} must be a list of words.")
            sides[side] = [word.strip() for word in listed]
    return words
