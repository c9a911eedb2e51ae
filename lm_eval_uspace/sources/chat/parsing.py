"""Turn a chat server's JSON into `Completion` objects, keeping only the numbers that are sound.

The JSON may come live from a server or from a saved file. T is the number of tokens for which the
server sent log-probabilities. A token's *top list* holds the likeliest candidates at its step.
*Bare zeros* are log-probabilities of 0 without a top list: the model may have been certain, or the
server may have filled them in.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import entr, softmax

from lm_eval_uspace.sources.chat.completion import (
    WHY_BARE_ZEROS,
    WHY_PLACEHOLDERS,
    WHY_SHORT_TOP_LISTS,
    BadCompletionError,
    Completion,
    EmptyCompletionError,
    FailedRequestError,
)
from lm_eval_uspace.sources.chat.consistency import check_token_count
from lm_eval_uspace.sources.chat.dialects import (
    FAILED_FINISH_REASONS,
    FINISH_BY_REASON,
    RawCompletion,
    read_dialect,
)
from lm_eval_uspace.sources.chat.logprobs import (
    are_placeholders,
    as_logprobs,
    candidate_logprobs,
    pack,
    top_ids,
    top_matrix,
)
from lm_eval_uspace.store.trace import Signal
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import printable

# A model can be certain of every token only in a very short answer, such as "B" or "New York". In
# an answer of more words than this, bare zeros are taken for placeholders.
_MAX_CERTAIN_WORDS = 2


def read_completion(response: Any, echo: str = "") -> Completion:
    """Read a response with one choice in any dialect, and keep the numbers that are consistent.

    Args:
        response: The server's JSON.
        echo: Text of the prompt that the server repeats before the answer. It is removed.

    Raises:
        FailedRequestError: If the request broke off, or the completion is empty.
        BadCompletionError: If `response` is not a completion with one choice.
    """
    with _reporting_wrong_shape(response):
        choices = read_dialect(response)
        if len(choices) > 1:
            raise BadCompletionError(f"it has {len(choices)} choices, and a score belongs to one")
        (raw,) = choices
        return _from_raw(replace(raw, content=raw.content.removeprefix(echo)))


def read_choices(response: Any) -> list[Completion | FailedRequestError]:
    """Read each of a response's choices as `read_completion` reads one, with its own length.

    Returns:
        For each choice in order its completion, or the error if it broke off or is empty.

    Raises:
        BadCompletionError: If `response` is not a completion.
    """
    outcomes: list[Completion | FailedRequestError] = []
    with _reporting_wrong_shape(response):
        for raw in read_dialect(response):
            try:
                outcomes.append(_from_raw(raw))
            except FailedRequestError as error:
                outcomes.append(error)
    return outcomes


@contextmanager
def _reporting_wrong_shape(response: Any) -> Iterator[None]:
    """Turn the errors from reading JSON of an unexpected shape into a `BadCompletionError`."""
    try:
        yield
    except BadCompletionError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        server_error = response.get("error") if isinstance(response, dict) else None
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadCompletionError(f"it is no chat completion ({server_error or cause})") from error


def _from_raw(raw: RawCompletion) -> Completion:
    """Check what a server sent, and build a completion from the parts that pass."""
    reason = raw.finish_reason
    pieces = raw.pieces
    if reason in FAILED_FINISH_REASONS:
        raise FailedRequestError(f"its finish_reason is {reason!r}, so the answer is not whole")
    length, why_unusable = check_token_count(raw, pieces)
    finish = FINISH_BY_REASON.get(
        reason
    )  # "stop", "length" or "refused". None for an unknown reason.
    if finish != "refused" and not (length or raw.content or raw.reasoning):
        raise EmptyCompletionError("the reply is empty, and has no tokens")

    problem = None
    if not finish:
        problem = f"the finish_reason {reason!r:.40} does not say that it ended"
    # `is_usage_shared` means that the server gave one token count for several choices together. If
    # their thinking is hidden too, nothing tells how long this one's was.
    if raw.is_usage_shared and raw.usage_thinking_tokens and not raw.reasoning:
        problem = "its hidden thinking is counted only for all choices together"
    reasoning = raw.reasoning
    if reasoning is None and raw.usage_thinking_tokens:
        reasoning = ""  # The model thought, but the server hides the text.
    has_all_ids = raw.token_ids and len(raw.token_ids) == length
    completion = Completion(
        content=raw.content,
        finish=finish or "stop",
        length=length,
        reasoning=reasoning,
        model=printable(raw.model),
        pieces=None if why_unusable else pieces,
        token_ids=raw.token_ids if has_all_ids else None,
        prompt_ids=raw.prompt_ids,
        prompt_length=raw.prompt_length,
        provider=printable(raw.provider),
        fingerprint=raw.fingerprint,
        problem=problem,
    )
    if why_unusable:
        return completion.without_logprobs(why_unusable)
    return _with_logprobs(completion, raw.entries)


def _with_logprobs(completion: Completion, entries: list[Json]) -> Completion:
    """Return the completion with the signals that its tokens' entries give."""
    chosen = as_logprobs([entry.get("logprob") for entry in entries])  # [T]
    top_lists = []
    for entry in entries:
        candidates = entry.get("top_logprobs") or ()
        top_lists.append([candidate.get("logprob") for candidate in candidates])
    top = top_matrix(top_lists)  # [T, TOP]
    list_lengths = np.array([len(values) for values in top_lists])
    if are_placeholders(chosen, top, list_lengths):
        is_short = len(completion.content.split()) <= _MAX_CERTAIN_WORDS
        may_be_certain = is_short and (chosen == 0).all() and not list_lengths.any()
        return completion.without_logprobs(WHY_BARE_ZEROS if may_be_certain else WHY_PLACEHOLDERS)

    lacks: dict[Signal, str] = {}
    if np.isnan(chosen).any():
        lacks["logprob"] = "the server gave -9999 or nothing as the log-probability of a token"
    if np.isnan(chosen[0]):
        lacks["first_logprob"] = lacks["logprob"]
    if np.isnan(top).any():
        lacks["top_logprob"] = WHY_SHORT_TOP_LISTS
    completion = replace(
        completion, logprob=chosen.tolist(), lacks=lacks, first_top=candidate_logprobs(entries[0])
    )
    if "top_logprob" in lacks:
        return completion
    # `softmax` rescales each top list to a total probability of 1, and `entr` is -p log p.
    entropies = entr(softmax(top, axis=1)).sum(axis=1)
    ids = top_ids(entries)
    return replace(
        completion,
        top_logprob=top.mean(1).tolist(),
        top_entropy=entropies.tolist(),
        packed_top_logprobs=pack(top, np.float32),
        packed_top_ids=None if ids is None else pack(ids, np.int32),
    )
