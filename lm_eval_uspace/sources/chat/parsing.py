"""Turn a chat server's JSON into `Completion` objects, dropping any unreliable numbers.

The JSON may come live from a server or from a saved file. A response holds one or more *choices*,
which are separate answers to the same prompt.

A token's *top list* holds the likeliest candidates at its step. A *placeholder* is a 0 or -9999
that a server sends in place of a real log-probability. *Bare zeros* are log-probabilities of 0
without a top list: the model may have been certain, or the zeros may be placeholders.

The error messages in this module are clauses that a caller puts into a longer message. The "it" in
such a clause is the response or one of its choices.

In array shapes, T is the number of tokens with log-probabilities, and TOP is 20, a full top list.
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

# A model can be certain of every token only in a very short answer, such as "B" or "New York".
# Bare zeros may therefore be real only in an answer of at most this many words.
_MAX_CERTAIN_WORDS = 2


def read_completion(response: Any, echo: str = "") -> Completion:
    """Read a response that has one choice, in any of the JSON formats that servers use.

    Args:
        response: The server's JSON.
        echo: Text of the prompt that the server repeats before the answer. It is removed.

    Raises:
        FailedRequestError: If the request broke off, or the completion is empty.
        BadCompletionError: If `response` is not a completion with one choice.
    """
    with _reporting_malformed_json(response):
        choices = read_dialect(response)
        if len(choices) > 1:
            raise BadCompletionError(f"it has {len(choices)} choices, but only one can be scored")
        (raw,) = choices
        return _from_raw(replace(raw, content=raw.content.removeprefix(echo)))


def read_choices(response: Any) -> list[Completion | FailedRequestError]:
    """Read a response that can have several choices.

    Returns:
        One entry for each choice: its completion, or an error if the choice broke off or is empty.

    Raises:
        BadCompletionError: If `response` is not a completion.
    """
    outcomes: list[Completion | FailedRequestError] = []
    with _reporting_malformed_json(response):
        for raw in read_dialect(response):
            try:
                outcomes.append(_from_raw(raw))
            except FailedRequestError as error:
                outcomes.append(error)
    return outcomes


@contextmanager
def _reporting_malformed_json(response: Any) -> Iterator[None]:
    """Turn the errors from reading JSON of an unexpected structure into a `BadCompletionError`."""
    try:
        yield
    except BadCompletionError:
        raise  # This is a `ValueError`, so the clause below would otherwise wrap it again.
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        server_error = response.get("error") if isinstance(response, dict) else None
        # A `KeyError` prints as just the missing key, which gives "it has no 'choices'".
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise BadCompletionError(
            f"it is not a chat completion ({server_error or cause})"
        ) from error


def _from_raw(raw: RawCompletion) -> Completion:
    """Check what a server sent, and build a completion from the parts that pass."""
    reason = raw.finish_reason
    token_texts = raw.pieces
    if reason in FAILED_FINISH_REASONS:
        raise FailedRequestError(f"its finish_reason is {reason!r}, so the answer is not whole")
    # `length` is the number of generated tokens, or 0 if unknown. `why_unusable` is None if the
    # log-probabilities cover the whole answer, and otherwise says what is wrong with them.
    length, why_unusable = check_token_count(raw, token_texts)
    # `finish` is "stop", "length" or "refused", or None if we do not recognise `reason`.
    finish = FINISH_BY_REASON.get(reason)
    is_empty = not (length or raw.content or raw.reasoning)
    if is_empty and finish != "refused":  # A refusal may be empty without being a failed request.
        raise EmptyCompletionError("the reply is empty, and has no tokens")

    problem = None  # If this is set, the answer is not graded, and `problem` says why.
    if not finish:
        # `!r:.40` cuts the reason's `repr` to 40 characters.
        problem = f"the finish_reason {reason!r:.40} does not say that it ended"
    # `is_usage_shared` means that the server gave one token count for several choices together. If
    # the thinking is hidden too, the length of this choice's thinking cannot be determined.
    has_hidden_thinking = raw.usage_thinking_tokens and not raw.reasoning
    if raw.is_usage_shared and has_hidden_thinking:
        problem = "its hidden thinking is counted only for all choices together"
    reasoning = raw.reasoning
    if reasoning is None and raw.usage_thinking_tokens:
        reasoning = ""  # The model thought, but the server hides the text.
    has_all_ids = raw.token_ids and len(raw.token_ids) == length
    completion = Completion(
        content=raw.content,
        finish=finish or "stop",  # The field cannot be None. `problem` marks an unknown finish.
        length=length,
        reasoning=reasoning,
        model=printable(raw.model),
        pieces=None if why_unusable else token_texts,
        token_ids=raw.token_ids if has_all_ids else None,
        prompt_ids=raw.prompt_ids,
        prompt_length=raw.prompt_length,
        provider=printable(raw.provider),
        fingerprint=raw.fingerprint,  # The server's `system_fingerprint`, not a run's fingerprint.
        problem=problem,
    )
    if why_unusable:
        return completion.without_logprobs(why_unusable)
    return _with_logprobs(completion, raw.entries)


def _with_logprobs(completion: Completion, entries: list[Json]) -> Completion:
    """Return the completion with its per-token signals added.

    `entries` holds the server's JSON for each token, with its `logprob` and its `top_logprobs`.
    """
    # The generated tokens' log-probabilities, [T]. A missing value or a -9999 becomes NaN.
    chosen = as_logprobs([entry.get("logprob") for entry in entries])
    top_lists = []
    for entry in entries:
        candidates = entry.get("top_logprobs") or ()
        top_lists.append([candidate.get("logprob") for candidate in candidates])
    top = top_matrix(top_lists)  # [T, TOP], where a short list is padded with NaN.
    list_lengths = np.array([len(values) for values in top_lists])
    if are_placeholders(chosen, top, list_lengths):
        # The values look like placeholders, so they are dropped. But a model can be certain of a
        # short answer. That case gets its own reason, so that `with_zeros_trusted` can undo it.
        are_bare_zeros = (chosen == 0).all() and (list_lengths == 0).all()
        is_short = len(completion.content.split()) <= _MAX_CERTAIN_WORDS
        may_be_real = are_bare_zeros and is_short
        return completion.without_logprobs(WHY_BARE_ZEROS if may_be_real else WHY_PLACEHOLDERS)

    lacks: dict[Signal, str] = {}  # The signals that are missing, each with the reason.
    if np.isnan(chosen).any():
        lacks["logprob"] = "the server gave -9999 or nothing as the log-probability of a token"
        if np.isnan(chosen[0]):
            # The first token's value is a signal of its own, which a later NaN does not affect.
            lacks["first_logprob"] = lacks["logprob"]
    if np.isnan(top).any():
        lacks["top_logprob"] = WHY_SHORT_TOP_LISTS
    first_top_list = candidate_logprobs(entries[0])  # {token text: log-probability}
    completion = replace(completion, logprob=chosen.tolist(), lacks=lacks, first_top=first_top_list)
    if "top_logprob" in lacks:
        return completion
    # `softmax` rescales each top list to a total probability of 1, and `entr` is -p log p.
    entropies = entr(softmax(top, axis=1)).sum(axis=1)
    ids = top_ids(entries)  # [T, TOP], or None if the server gave only the candidates' texts.
    # `pack` encodes an array in base64, for storage.
    return replace(
        completion,
        top_logprob=top.mean(axis=1).tolist(),  # This signal is the mean of each top list.
        top_entropy=entropies.tolist(),
        packed_top_logprobs=pack(top, np.float32),
        packed_top_ids=None if ids is None else pack(ids, np.int32),
    )
