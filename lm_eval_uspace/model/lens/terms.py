"""Read the anchors and poles of the four categories of doubt, and find their tokens in one model.

`DOUBT_KINDS` holds the names of the categories, such as "ambiguity". A category has two *sides*:
its anchors, such as "unclear", and its poles, such as "clear". All these words are called *terms*.
terms.json holds the paper's terms, which come from Chen et al. 2018 and Rocklage et al. 2023.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.store.trace import DOUBT_KINDS
from lm_eval_uspace.utils.errors import UspaceError

SIDES = {"anchors": 1.0, "poles": -1.0}
"""The sign of each side: a category's direction is its mean anchor minus its mean pole."""
EXAMPLE_JSON = '{"ambiguity": {"anchors": ["unclear"], "poles": ["clear"]}, ...}'
Words = dict[str, dict[str, list[str]]]
"""Lists of words by category and then by side, as in `EXAMPLE_JSON`."""


@dataclass(frozen=True)
class TermTokens:
    """The anchors and poles as tokens of one model. Only a word that is one token can be used."""

    tokens: list[int]
    """The n distinct tokens, in ascending order."""
    weights: Tensor
    """A [4, n] matrix with a row for each category.

    If `directions` is an [n, hidden size] matrix with a vector for each token, then a row of
    `weights @ directions` is the category's mean anchor vector minus its mean pole vector.
    """
    used_words: Words
    """The words that are a single token."""
    dropped_words: Words
    """The other words, which take several tokens or are unknown to the tokenizer."""


def load_terms(tokenizer: Tokenizer, file: str | None) -> TermTokens:
    """Read the words from a JSON file, or the bundled ones if `file` is None, and tokenise them."""
    path = Path(file).expanduser() if file else Path(__file__).with_name("terms.json")
    words = _read_words(path)
    token_by_word = _single_token_words(tokenizer, words)
    tokens = sorted(set(token_by_word.values()))
    weights = torch.zeros(len(DOUBT_KINDS), len(tokens), dtype=torch.float64)
    used_words: Words = {category: {} for category in DOUBT_KINDS}
    dropped_words: Words = {category: {} for category in DOUBT_KINDS}
    for row, category in enumerate(DOUBT_KINDS):
        for side, sign in SIDES.items():
            side_words = words[category][side]
            usable = [word for word in side_words if word in token_by_word]
            if not usable:
                raise UspaceError(
                    f"None of the {side} of {category} is a single token for this model. Pass "
                    "terms=FILE in --model_args, with words that are single tokens."
                )
            used_words[category][side] = usable
            dropped_words[category][side] = [
                word for word in side_words if word not in token_by_word
            ]
            for word in usable:
                column = tokens.index(token_by_word[word])
                # Dividing by the number of words gives the side's mean. `+=` is needed because a
                # token can occur twice in a category. For example, terms.json follows the paper in
                # listing "consensus" as both an anchor and a pole.
                weights[row, column] += sign / len(usable)
    return TermTokens(
        tokens=tokens, weights=weights, used_words=used_words, dropped_words=dropped_words
    )


def _single_token_words(tokenizer: Tokenizer, words: Words) -> dict[str, int]:
    """Map each word that is a single token to that token's id."""
    token_by_word = {}
    for sides in words.values():
        for word in sides["anchors"] + sides["poles"]:
            token = _single_token(tokenizer, word)
            if token is not None:
                token_by_word[word] = token
    return token_by_word


def _single_token(tokenizer: Tokenizer, word: str) -> int | None:
    """Return the word's token id, or None if the word is not a single token."""
    # Try a leading space first, because a word within a sentence is tokenised with that space.
    for text in (" " + word, word):
        ids = tokenizer.encode(text, add_special_tokens=False)
        # A tokenizer may turn a word that it cannot spell into its one "unknown" token.
        if len(ids) == 1 and ids[0] != tokenizer.unk_token_id:
            return int(ids[0])
    return None


def _read_words(path: Path) -> Words:
    """Read and check a file of words, and strip the white space around each word."""
    try:
        words = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read the terms in {path} ({error}). Give JSON: {EXAMPLE_JSON}"
        ) from error
    if not isinstance(words, dict) or set(words) != set(DOUBT_KINDS):
        raise UspaceError(
            f"{path} must have exactly the keys {', '.join(DOUBT_KINDS)}: {EXAMPLE_JSON}"
        )
    for category, sides in words.items():
        if not isinstance(sides, dict) or set(sides) != set(SIDES):
            raise UspaceError(f"{path}: {category} must have anchors and poles: {EXAMPLE_JSON}")
        for side, side_words in sides.items():
            if not _is_list_of_words(side_words):
                raise UspaceError(f"{path}: the {side} of {category} must be a list of words.")
            sides[side] = [word.strip() for word in side_words]
    return words


def _is_list_of_words(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(word, str) and word.strip() for word in value)
