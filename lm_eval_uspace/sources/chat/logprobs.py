"""Turn a server's log-probabilities into arrays, and tell real values from made-up ones.

A server's response has an *entry* for each generated token. The entry gives the token's
log-probability and a *top list* of the likeliest candidates at that step. Some servers fill in
*placeholders* instead of real log-probabilities, such as 0 or -9999.

In array shapes, T is the number of entries.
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

# The next three thresholds are heuristic choices.
# The allowance for rounding around 0. A log-probability may be this far above 0 and still be real,
# and the best candidate's may be this far below 0 and still show certainty.
_NEAR_ZERO = 1e-3
# A token is treated as certain only if the second likeliest token has a log-probability below this.
_UNLIKELY = -5
# If a completion is longer than this and all its log-probabilities are 0, we suspect placeholders.
_MAX_CERTAIN_TOKENS = 64


def top_matrix(top_lists: list[list[Any]]) -> np.ndarray:
    """Return each token's `TOP` largest log-probabilities [T, TOP], padded with NaN.

    If the sampled token is not among the `TOP` likeliest, a server may append it to the top list.
    That extra value is the smallest in the list, so it is dropped.
    """
    longest = max(len(values) for values in top_lists)
    width = max(TOP, longest)
    padded = [values + [None] * (width - len(values)) for values in top_lists]
    # Sorting the negated values gives a descending order that still has NaN last.
    descending = -np.sort(-as_logprobs(padded))
    return descending[:, :TOP]


def top_ids(entries: list[Json]) -> np.ndarray | None:
    """Return the candidates' token ids [T, TOP], in the same order as `top_matrix`.

    The result is None if any candidate has no id. llama.cpp sends ids, but OpenAI's format has only
    each token's text. The caller must make sure that every top list has at least `TOP` candidates.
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
    """Encode an array [T, TOP] in base64, which is about a quarter the size of JSON numbers."""
    little_endian = np.dtype(dtype).newbyteorder("<")
    return base64.b64encode(values.astype(little_endian).tobytes()).decode()


def unpack(text: str, dtype: type) -> np.ndarray:
    """Decode what `pack` has written."""
    little_endian = np.dtype(dtype).newbyteorder("<")
    return np.frombuffer(base64.b64decode(text), little_endian).reshape(-1, TOP)


def candidate_logprobs(entry: Json) -> dict[str, float]:
    """Return `{token text: log-probability}` for an entry's top list and its sampled token."""
    # The entry itself describes the sampled token, with the same keys as a candidate.
    candidates = [*(entry.get("top_logprobs") or ()), entry]
    logprobs = {}
    # Two tokens can have the same text. The list starts with the likeliest token, so iterating
    # backwards leaves the higher value in the dict.
    for candidate in reversed(candidates):
        logprobs[candidate["token"]] = float(as_logprobs(candidate.get("logprob")))
    return {token: value for token, value in logprobs.items() if not math.isnan(value)}


def are_placeholders(chosen: np.ndarray, top: np.ndarray, list_lengths: np.ndarray) -> bool:
    """Return whether a completion's log-probabilities should be rejected as made up.

    A log-probability of exactly 0 is *suspect* unless the top list confirms that the model was
    certain. The completion's values are rejected in three cases:

    - Every value is missing or suspect.
    - Every value is 0, and at least one is suspect.
    - Some tokens were drafted by another model.

    Args:
        chosen: [T] The log-probabilities of the generated tokens. A missing value or an obvious
            placeholder, such as -9999, is NaN.
        top: [T, TOP] Each step's largest log-probabilities, in descending order, padded with NaN.
        list_lengths: [T] How many candidates the server listed at each step.
    """
    is_zero = chosen == 0
    is_suspect_zero = is_zero & ~_confirms_certainty(chosen, top, list_lengths)

    has_no_real_value = (is_suspect_zero | np.isnan(chosen)).all()
    # If every value is 0, one suspect 0 is enough to distrust even those that look certain.
    is_all_zero_with_suspect = is_zero.all() and is_suspect_zero.any()
    # Under speculative decoding, a smaller model drafts some of the tokens. Servers report a 0 and
    # no top list for those tokens, while the other tokens do have lists.
    has_top_list = list_lengths > 0
    has_drafted_tokens = has_top_list.any() and (is_suspect_zero & ~has_top_list).any()
    return bool(has_no_real_value or is_all_zero_with_suspect or has_drafted_tokens)


def _confirms_certainty(
    chosen: np.ndarray, top: np.ndarray, list_lengths: np.ndarray
) -> np.ndarray:
    """Return, for each token, whether its top list shows that the model was certain.

    The best candidate must be near 0 and have no close rival. The arguments are those of
    `are_placeholders`.
    """
    is_best_near_zero = top[:, 0] > -_NEAR_ZERO
    has_no_rival = top[:, 1] < _UNLIKELY  # False where there is no second candidate, which is NaN.
    # A server may omit very unlikely candidates, so a top list of one token can also mean that
    # there is no rival. We trust such lists only if `chosen` shows no sign of placeholders.
    is_long_and_all_zero = (chosen == 0).all() and len(chosen) > _MAX_CERTAIN_TOKENS
    trusts_one_token_lists = not (is_long_and_all_zero or np.isnan(chosen).any())
    if trusts_one_token_lists:
        has_no_rival |= list_lengths == 1
    return is_best_near_zero & has_no_rival


def as_logprobs(values: Any) -> np.ndarray:
    """Convert to an array, with NaN for None, a placeholder, or a number clearly above 0."""
    numbers = np.array(values, np.float64)
    return np.where((numbers > PLACEHOLDER_BELOW) & (numbers < _NEAR_ZERO), numbers, np.nan)
