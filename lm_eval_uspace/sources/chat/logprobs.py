"""Turn a server's log-probabilities into arrays, and tell real values from made-up ones.

The module `completion` calls these functions on the tokens that a server listed. For each token, a
server gives its log-probability and a *top list* of the likeliest candidates at that step. Some
servers fill in *placeholders* there, such as 0 or -9999.

In array shapes, T is the number of listed tokens.
"""

import base64
import math
from typing import Any

import numpy as np

from lm_eval_uspace.utils.files import Json

TOP = 20
"""How many of the likeliest tokens at each step the scores use."""
# A log-probability below this is a placeholder. OpenAI writes -9999 for a token outside its top
# list, and other servers write the lowest float.
PLACEHOLDER_BELOW = -9000
# A log-probability within this of 0, on either side, is taken to be 0 but for rounding.
_NEAR_ZERO = 1e-3
# A token is all but certain only if the runner-up's log-probability is below this.
_UNLIKELY = -5
# No model is certain of this many tokens in a row, so zeros with no runner-up are then made up.
_MAX_CERTAIN_TOKENS = 64


def top_matrix(top_lists: list[list[Any]]) -> np.ndarray:
    """Return each token's `TOP` largest log-probabilities [T, TOP], padded with NaN.

    A server can add the sampled token as one more entry. That is then the smallest, and is cut.
    """
    longest = max(len(values) for values in top_lists)
    width = max(TOP, longest)
    padded = [values + [None] * (width - len(values)) for values in top_lists]
    # Sorting the negated values gives a descending order that still has NaN last.
    descending = -np.sort(-as_logprobs(padded))
    return descending[:, :TOP]


def top_ids(entries: list[Json]) -> np.ndarray | None:
    """Return the ids [T, TOP] in the order of `top_matrix`, or None if a candidate has none.

    llama.cpp gives them. OpenAI's format has only each token's text. Every top list must be full.
    """
    rows = []
    for entry in entries:
        candidates = entry["top_logprobs"]
        if not all(isinstance(candidate.get("id"), int) for candidate in candidates):
            return None
        logprobs = as_logprobs([candidate.get("logprob") for candidate in candidates])
        order = np.argsort(-logprobs, kind="stable")
        rows.append([candidates[index]["id"] for index in order[:TOP]])
    return np.array(rows)


def pack(values: np.ndarray, dtype: type) -> str:
    """Encode an array [T, TOP] in base64, which takes a quarter of the room of JSON numbers."""
    little_endian = np.dtype(dtype).newbyteorder("<")
    return base64.b64encode(values.astype(little_endian).tobytes()).decode()


def unpack(text: str, dtype: type) -> np.ndarray:
    """Decode what `pack` has written."""
    little_endian = np.dtype(dtype).newbyteorder("<")
    return np.frombuffer(base64.b64decode(text), little_endian).reshape(-1, TOP)


def candidate_logprobs(entry: Json) -> dict[str, float]:
    """Return the log-probabilities of one step's top list and sampled token, by their text."""
    candidates = [*(entry.get("top_logprobs") or ()), entry]
    logprobs = {}
    # Two tokens can have the same text. Going backwards lets the first, and likeliest, win.
    for candidate in reversed(candidates):
        logprobs[candidate["token"]] = float(as_logprobs(candidate.get("logprob")))
    return {token: value for token, value in logprobs.items() if not math.isnan(value)}


def are_placeholders(chosen: np.ndarray, top: np.ndarray, list_lengths: np.ndarray) -> bool:
    """Return whether a server filled in zeros or placeholders for the log-probabilities.

    Args:
        chosen: [T] The log-probabilities of the generated tokens.
        top: [T, TOP] Each step's largest log-probabilities, in descending order.
        list_lengths: [T] How many candidates the server listed at each step.
    """
    # A true 0 belongs to a token that is all but certain, and then its top list says so too: the
    # runner-up is far behind, or so far that the server lists none.
    is_zero = chosen == 0
    has_no_rival = top[:, 1] < _UNLIKELY
    # A list of one token also means that there is no rival, but only in a completion without other
    # signs of made-up values: many tokens that are all 0, or a placeholder (NaN).
    is_long_run_of_zeros = is_zero.all() and len(chosen) > _MAX_CERTAIN_TOKENS
    if not is_long_run_of_zeros and not np.isnan(chosen).any():
        has_no_rival |= list_lengths == 1
    is_certain = (top[:, 0] > -_NEAR_ZERO) & has_no_rival
    is_suspect_zero = is_zero & ~is_certain

    # Any of three patterns gives the server away. First, every value is a suspect 0 or is missing.
    has_no_real_value = (is_suspect_zero | np.isnan(chosen)).all()
    # Second, every value is 0, and at least one is not backed by its top list.
    has_only_zeros = is_zero.all() and is_suspect_zero.any()
    # Third, some tokens have a 0 and no top list, while others have a list. Under speculative
    # decoding, servers do that to the tokens that a smaller model drafted.
    has_bare_zeros = list_lengths.any() and (is_suspect_zero & (list_lengths == 0)).any()
    return bool(has_no_real_value or has_only_zeros or has_bare_zeros)


def as_logprobs(values: Any) -> np.ndarray:
    """Convert to an array, with NaN for None, a placeholder, or a number clearly above 0."""
    numbers = np.array(values, np.float64)
    return np.where((numbers > PLACEHOLDER_BELOW) & (numbers < _NEAR_ZERO), numbers, np.nan)
