"""Explain why a trace cannot give a score, and how a user can get it.

A score needs certain signals. A source that cannot give one of the usual signals notes the reason
in the trace's `lacks`. The two rich signals are seldom in a trace at all, so the reason for their
absence is worked out here. They are "topk", the 20 likeliest tokens at each step (the *top 20*),
and "states", each token's hidden state.
"""

from collections.abc import Iterable

from lm_eval_uspace.store.trace import Need, RichSignal, Trace


def why_absent(score_name: str, needs: Iterable[Need], trace: Trace) -> str | None:
    """Return why a trace lacks a signal that a score needs, or None if no reason is known.

    If several signals are lacking, the reason is that of the last one in `needs`.
    """
    # A refused or faulty completion has no answer at all, which its status already says.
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
    # Local weights have read these tokens before, so a replay can give the signal.
    if trace.was_read_by_weights:
        return (
            f"its signals are not stored. `uspace score FOLDER --add {score_name}` computes it by "
            "a replay, as does `model.score(trace)`"
        )
    weights = "Name the weights in --model_args: replay=WEIGHTS, or pretrained= for an import"
    if signal == "states":
        return f"the hidden states take a replay on the model's weights. {weights}"
    # Without weights, only a server can give the top 20. `top_logprob` is their mean. If even that
    # is lacking, the server gave none. Otherwise it gave them, and they were not stored.
    if "top_logprob" in trace.lacks:
        return f"{trace.lacks['top_logprob']}. {weights}"
    return (
        "an earlier release stored these answers, and kept only the mean of the server's top 20. "
        f"{weights}. Or repeat the run or the import in another run_dir"
    )
