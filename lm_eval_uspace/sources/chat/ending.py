"""Tell whether an answer's log-probabilities include that of its stop token.

Servers differ in this, and llama.cpp's lists the stop token in a whole completion but not in a
stream. The same answer then has other scores, since they are computed over other tokens. So a gate
compares each answer's `TokenEnding` with those of the answers that it was made from.

The *listed* tokens are those that came with a log-probability.
"""

from lm_eval_uspace.model.leaks import SPECIAL_TOKEN
from lm_eval_uspace.store.trace import TokenEnding, Trace


def is_stop_token(last_piece: str, content: str) -> bool:
    """Return whether the last listed token of a finished answer is its stop token.

    A server lists that as an empty text, or as a special token that is not part of the content.
    """
    if not last_piece:
        return True
    return bool(SPECIAL_TOKEN.fullmatch(last_piece)) and not content.endswith(last_piece)


def ending_of(trace: Trace) -> TokenEnding | None:
    """Return how a trace ends, or None if it is unfinished or its tokens do not show that."""
    if trace.failure_status or not trace.has("logprob"):
        return None
    answer_start = trace.text.rfind(trace.answer)  # -1 if the tokens do not spell the answer.
    tail = trace.text[answer_start + len(trace.answer) :] if answer_start >= 0 else ""
    if trace.has("distribution"):  # Local weights have read it, and they read the stop token too.
        return TokenEnding(has_stop_token=True, tail=tail)

    last_listed = len(trace.token_ids) - trace.unlisted - 1
    # If a source gives no texts for its tokens, as a table does, the last token holds all the text.
    if last_listed > 0 and trace.text_ends[last_listed - 1] == 0:
        return None
    last_piece = trace.pieces(first=last_listed)[0]
    return TokenEnding(has_stop_token=is_stop_token(last_piece, trace.answer), tail=tail)
