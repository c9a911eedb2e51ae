"""Explain why a trace cannot give a score, and how a user can get it.

A score needs certain signals. If a source cannot give a signal such as the entropy, it records the
reason in `trace.lacks`, a mapping from signal names to reasons.

There are two rich signals: "topk" holds the 20 likeliest tokens at each step (the *top 20*), and
"states" holds each token's hidden state. A trace stores the top 20 only if a server sent them, and
never stores the states. So a rich signal can be missing even if `lacks` gives no reason. This
module then works out the reason.
"""

from collections.abc import Iterable

from lm_eval_uspace.store.trace import Need, RichSignal, Trace


def why_absent(score_name: str, needs: Iterable[Need], trace: Trace) -> str | None:
    """Return why a trace lacks a signal that a score needs, or None if no reason is known.

    `needs` names the score's signals. If several are missing, only the last one is explained.
    """
    # A void trace holds no answer. Its status already explains why it has no score.
    if trace.is_void:
        return None
    reason = None
    for signal in needs:
        if signal == "topk" or signal == "states":
            if not trace.has(signal):
                reason = _why_no_rich_signal(trace, signal, score_name)
        elif signal in trace.lacks:
            reason = trace.lacks[signal]
    return reason


def _why_no_rich_signal(trace: Trace, signal: RichSignal, score_name: str) -> str:
    """Return why a trace does not hold the top 20 or the states, and how to get the score."""
    if signal in trace.lacks:
        return trace.lacks[signal]
    if trace.was_run_on_local_weights:
        # Local weights generated or replayed the trace, so a new replay can compute the signal.
        return (
            f"the signals that {score_name} needs are not stored. To compute it by a replay, run "
            f"`uspace score FOLDER --add {score_name}` or call `model.score(trace)`"
        )
    how_to_fix = "Name the weights in --model_args: replay=WEIGHTS, or pretrained= for an import"
    if signal == "states":
        return f"the hidden states need a replay on the model's weights. {how_to_fix}"
    # The missing signal is "topk". Without weights, the top 20 can come only from a server.
    if "top_logprob" in trace.lacks:
        # "top_logprob" is the mean log-probability of the top 20. The server never sent the top 20,
        # so the reason that was recorded for their mean applies here too.
        return f"{trace.lacks['top_logprob']}. {how_to_fix}"
    # The server sent the top 20, yet the trace lacks them. Only earlier releases discarded them.
    return (
        "an earlier release stored these answers, and kept only the mean of the server's top 20. "
        f"{how_to_fix}. Or repeat the run or the import in another run_dir"
    )
