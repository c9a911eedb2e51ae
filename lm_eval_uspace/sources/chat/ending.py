"""Find out whether an answer's log-probabilities include one for its stop token.

Servers differ in this. The llama.cpp server even lists the stop token when it returns a completion
in one piece, but not when it streams. The same answer then gets different scores, since they are
computed over different tokens. So a gate checks that each new answer has the same `TokenEnding` as
the answers from which its threshold was chosen.

The *listed* tokens are those that came with a log-probability.
"""

from lm_eval_uspace.model.leaks import SPECIAL_TOKEN
from lm_eval_uspace.store.trace import TokenEnding, Trace


def is_stop_token(last_piece: str, content: str) -> bool:
    """Return whether the last listed token of a finished answer is its stop token.

    `last_piece` is the token's text, and `content` is the answer's text. A server lists the stop
    token as an empty string, or as a special token such as <|im_end|> that `content` leaves out.
    """
    if not last_piece:
        return True
    return bool(SPECIAL_TOKEN.fullmatch(last_piece)) and not content.endswith(last_piece)


def ending_of(trace: Trace) -> TokenEnding | None:
    """Return how a trace ends.

    The result is None if the answer failed, or if the trace lacks the log-probabilities or the
    texts of its tokens.
    """
    if trace.failure_status or not trace.has("logprob"):
        return None
    # The tail is the generated text after the answer, such as a stop string. It is left empty if
    # the generated text does not contain the answer verbatim.
    answer_start = trace.text.rfind(trace.answer)
    tail = trace.text[answer_start + len(trace.answer) :] if answer_start >= 0 else ""
    # Only local weights give the signals that need the whole distribution, such as the entropy.
    is_from_local_weights = trace.has("distribution")
    if is_from_local_weights:  # We then always compute the stop token's log-probability.
        return TokenEnding(has_stop_token=True, tail=tail)

    # A server may count more tokens than it lists. The trace then ends in `unlisted` dummy tokens.
    last_listed = len(trace.token_ids) - trace.unlisted - 1
    # If the server gave no token texts, the last listed token holds the whole text, and the earlier
    # ones are empty. `text_ends` holds the offset in `trace.text` at which each token ends.
    lacks_token_texts = last_listed > 0 and trace.text_ends[last_listed - 1] == 0
    if lacks_token_texts:
        return None
    last_piece = trace.pieces(first=last_listed)[0]  # The text of that token.
    return TokenEnding(has_stop_token=is_stop_token(last_piece, trace.answer), tail=tail)
