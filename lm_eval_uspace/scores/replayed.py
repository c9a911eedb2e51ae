"""Compute users' scores that need rich signals, by replaying the answers.

The rich signals are each token's 20 likeliest candidates and its hidden state.

`ask`, `uspace score`, the padding study and lm-eval's table all get such scores through
`with_rich_signals`. It yields one answer at a time, so a caller that keeps only the scores needs
the same memory for any number of answers.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from lm_eval_uspace.scores.compute import Scores, compute_scores
from lm_eval_uspace.scores.registry import Score
from lm_eval_uspace.store.trace import RICH_FIELDS, RichSignal, Trace
from lm_eval_uspace.utils.errors import UspaceError

if TYPE_CHECKING:  # Importing the recorder would load torch.
    from lm_eval_uspace.sources.recorder import Recorder

# Traces are collected into a *window* before they are replayed, so that those of similar length can
# share a batch. A window is full when it reaches either of these limits.
WINDOW_TRACES = 256
WINDOW_TOKENS = 2**20

Key = TypeVar("Key")


def rich_needs(definitions: Iterable[Score]) -> set[RichSignal]:
    """Return the rich signals that any of these scores needs."""
    needs: set[RichSignal] = set()
    for definition in definitions:
        needs.update(signal for signal in RICH_FIELDS if signal in definition.needs)
    return needs


def check_same_model(recorder: "Recorder", traces: Sequence[Trace]) -> None:
    """Raise `UspaceError` if a trace's weights, block or steering differ from the recorder's.

    A trace is checked only if local weights generated it or have replayed it before, since no other
    trace is replayed here. A trace that does not say which model made it is skipped.
    """
    loaded_weights = recorder.spec.identity  # The weights' hashes and loading options.
    loaded_steer = str(recorder.steer) if recorder.steer else None  # A run stores it as a string.
    loaded_model = (loaded_weights, recorder.spec.block, loaded_steer)
    for trace in traces:
        if not trace.was_run_on_local_weights:
            continue
        if not trace.origin or not trace.origin.settings:
            continue
        settings = trace.origin.settings
        # `settings.engine` holds the source's options. Only the source `hf` has the option `steer`.
        trace_steer = getattr(settings.engine, "steer", None)
        if (settings.weights, settings.block, trace_steer) != loaded_model:
            raise UspaceError(
                f"The trace of item {trace.item_id} comes from other weights, or another dtype, "
                "block or steering. Call load_model with the arguments of the run that made it, "
                f"which used {trace.origin.model}."
            )


def score_with_replay(
    recorder: "Recorder | None", traces: Sequence[Trace], definitions: Collection[Score]
) -> list[Scores]:
    """Return each trace's scores in order, with one replay for all the scores that need it."""
    scores_by_index = {}
    for index, trace in with_rich_signals(recorder, enumerate(traces), rich_needs(definitions)):
        scores_by_index[index] = compute_scores(trace, definitions)
    for index, trace in enumerate(traces):
        if index not in scores_by_index:  # Its replay ran out of memory, so it lacks rich signals.
            scores_by_index[index] = compute_scores(trace, definitions)
    return [scores_by_index[index] for index in range(len(traces))]


def with_rich_signals(
    recorder: "Recorder | None", traces: Iterable[tuple[Key, Trace]], needs: set[RichSignal]
) -> Iterator[tuple[Key, Trace]]:
    """Yield each key with a copy of its trace that has the rich signals, in any order.

    A trace is yielded unchanged if it cannot be replayed, if `recorder` is None or if `needs` is
    empty. A trace whose replay runs out of memory is not yielded at all. The weights load only if
    there is something to replay.

    Args:
        recorder: Holds the weights that made the traces. None if there are no local weights.
        traces: Pairs of a key and a trace. The key is any value that identifies the trace to the
            caller, such as an index. The pairs are read only as they are needed.
        needs: The signals to add.
    """
    # One trace may be given under several keys, and is replayed once for all of them in its window.
    window: dict[Trace, list[Key]] = {}
    n_tokens = 0
    for key, trace in traces:
        # "non_finite" means that the model's logits became NaN or infinite during this answer.
        can_replay = trace.was_run_on_local_weights and trace.finish != "non_finite"
        if not (recorder and needs and can_replay):
            yield key, trace
            continue
        window.setdefault(trace, []).append(key)
        n_tokens += len(trace.prompt_ids) + len(trace.token_ids)
        if len(window) >= WINDOW_TRACES or n_tokens >= WINDOW_TOKENS:
            yield from _replay(recorder, window, needs)
            window = {}
            n_tokens = 0
    if window:
        assert recorder  # Without a recorder, no trace enters the window.
        yield from _replay(recorder, window, needs)


def _replay(
    recorder: "Recorder", keys_by_trace: dict[Trace, list[Key]], needs: set[RichSignal]
) -> Iterator[tuple[Key, Trace]]:
    """Replay one window, and yield each key with a copy of its trace that has the signals."""
    # These import torch, which a run without weights should not wait for.
    from lm_eval_uspace.model.engine.rich_signals import read_rich_signals
    from lm_eval_uspace.sources.chat.replay import WHY_PROMPT_UNCONFIRMED

    runner = recorder.forced_runner  # The model, set up for teacher-forced passes.
    for trace, arrays in read_rich_signals(runner, list(keys_by_trace), needs):
        fields: dict[str, Any] = arrays  # Keyed by the fields of `Trace`, such as "states".
        # `trace.lacks` maps the name of each absent signal to the reason why it is absent.
        if trace.lacks.get("coordinates") == WHY_PROMPT_UNCONFIRMED:
            # A server generated this answer, and an earlier replay with local weights could not
            # confirm that both use the same chat template. The hidden states could be wrong, so we
            # leave them out, like the coordinates. The candidates depend less on the template, and
            # are kept.
            fields.update(states=None, lacks={**trace.lacks, "states": WHY_PROMPT_UNCONFIRMED})
        for key in keys_by_trace[trace]:
            yield key, replace(trace, **fields)
