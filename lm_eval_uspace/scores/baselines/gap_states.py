"""Compute and store the hidden states that the Feature-Gaps baseline is fitted on.

An item's *state* at a layer (a block) is the layer's output in a replay, averaged over the
positions that predict the answer's tokens. The *ordinary* state comes from the item's own prompt.
A *gap* is the difference between the states under two contrasting instructions, such as "Answer
honestly." and "Lie in your answer." `INSTRUCTION_PAIRS` has three such pairs, and so three gaps.

`feature_gaps.py` uses `GapStates` to make the states and to read them back. In shapes, d is the
width of the hidden state.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from lm_eval_uspace.data.prompts import with_prompt
from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.gap_prompts import INSTRUCTION_PAIRS
from lm_eval_uspace.scores.baselines.method import in_groups
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, split_by_cell
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.files import digest

GROUP_SIZE = 32
"""How many items are replayed before their states are stored."""

_ALL_LAYERS = slice(None)


def mean_states(runner: ModelRunner, sequences: Sequence[ForcedSequence]) -> Floats32:
    """Replay token sequences, and return each block's mean output as [sequences, layers, d].

    The mean covers a sequence's *wanted* positions, which run from its index
    `first_wanted_position` to its end.

    Raises:
        MemoryError: If a sequence does not fit in memory even alone.
    """
    blocks = runner.architecture.blocks
    width = runner.architecture.width
    passes = _passes_for(runner, sequences)

    def read_batch(batch: list[ForcedSequence]) -> Sequence[Tensor]:
        sums = torch.zeros(len(batch), len(blocks), width)
        n_positions = torch.zeros(len(batch), dtype=torch.int64)

        def add_to_sums(output_mask: Tensor) -> AbstractContextManager[None]:
            return _summing_outputs(blocks, sums, output_mask)

        # `chunks` feeds the model one chunk of positions at a time. It runs each forward pass in
        # `with add_to_sums(output_mask)`, where the mask marks the wanted positions.
        for chunk in passes.chunks(batch, hooks=add_to_sums):
            n_positions += chunk.output_mask.sum(dim=1)  # [batch, positions] -> [batch]
        return (sums / n_positions[:, None, None]).unbind()

    means = dict(passes.run(sequences, read_batch))
    # `run` leaves out a sequence that does not fit.
    if len(means) < len(sequences):
        raise MemoryError("the trace does not fit")
    stacked = np.array([means[sequence].numpy() for sequence in sequences], np.float32)
    return stacked.reshape(-1, len(blocks), width)  # Gives three axes even if `sequences` is empty.


def _passes_for(runner: ModelRunner, sequences: Sequence[ForcedSequence]) -> ForcedPasses:
    """Return a `ForcedPasses` that gives outputs at all the wanted positions of these sequences."""
    # `ForcedPasses` uses `prompts` only to find a shared prefix, for which it gives no outputs. To
    # keep the wanted positions out of that prefix, we end each prompt at the first wanted position.
    # That position itself is safe, because a prompt's last token is never shared.
    prompts = [sequence.ids[: sequence.first_wanted_position + 1] for sequence in sequences]
    return ForcedPasses(runner, prompts=prompts)


@contextmanager
def _summing_outputs(blocks: nn.ModuleList, sums: Tensor, output_mask: Tensor) -> Iterator[None]:
    """Hook the blocks, so that their outputs at the `output_mask` positions are added to `sums`.

    `sums` is [batch, layers, d], and `output_mask` is a mask [batch, positions].
    """

    def add_output(layer: int, _block: nn.Module, _inputs: object, output: Tensor) -> None:
        states = block_output(output).float()  # [batch, positions, d]
        wanted_states = torch.where(output_mask[..., None].to(states.device), states, 0)
        sums[:, layer] += wanted_states.sum(dim=1).cpu()

    with ExitStack() as hooks:
        for layer, block in enumerate(blocks):
            hooks.enter_context(block.register_forward_hook(partial(add_output, layer)))
        yield


class GapStates:
    """The stored states of a run's items, with one file for each item.

    If the baseline is fitted on an item, the item's file holds [layers, 4, d]: the ordinary state,
    followed by the three pairs' gaps. Other items need only the ordinary state, so their files hold
    [layers, 1, d]. In all methods, `with_gaps` says whether the gaps are needed. A gap is NaN if
    an instruction makes the prompt too long for the model.
    """

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring

    def has(self, trace_ref: TraceRef, with_gaps: bool) -> bool:
        """Return whether an item's ordinary state is stored, and its gaps too if `with_gaps`."""
        # One layer is enough to see the shape: [1, 4, d] with gaps, and [1, 1, d] without.
        first_layer = _states_artifact(trace_ref).read_array(slice(0, 1))
        if first_layer is None:
            return False
        has_gaps = first_layer.shape[1] > 1
        return has_gaps or not with_gaps

    def make(self, trace_refs: Sequence[TraceRef], with_gaps: bool) -> None:
        """Compute and store the states that are not stored yet.

        If an item's replay fails, as when it runs out of memory, it is skipped with a warning.
        """
        missing = [trace_ref for trace_ref in trace_refs if not self.has(trace_ref, with_gaps)]
        if not missing:
            return
        # `forced_runner` is the loaded model, ready for replays.
        replay_group = partial(self._replay_group, self.scoring.recorder.forced_runner, with_gaps)
        with Progress("Replaying for feature_gaps", len(missing)) as bar:
            for cell_refs in split_by_cell(missing):
                # Traces of similar length share a batch with little padding.
                cell_refs.sort(key=lambda trace_ref: trace_ref.length_with_prompt)
                for trace_ref, states in in_groups(replay_group, cell_refs, GROUP_SIZE):
                    _states_artifact(trace_ref).write_array(states)
                    bar.finish_one()

    def is_finite(self, trace_ref: TraceRef, with_gaps: bool) -> bool:
        """Return whether a stored ordinary state is finite, and its gaps too if `with_gaps`."""
        states = _read_states(trace_ref, _ALL_LAYERS)
        if not with_gaps:
            states = states[:, :1]
        return bool(np.isfinite(states).all())

    def layers(self, trace_refs: Sequence[TraceRef], with_gaps: bool) -> Iterator[Floats32]:
        """Yield the stored states one layer at a time, as [items, 4, d] or [items, 1, d].

        All layers of a large model together would fill the memory.
        """
        n_layers = len(_read_states(trace_refs[0], _ALL_LAYERS))
        for layer in range(n_layers):
            rows = []
            for trace_ref in trace_refs:
                states = _read_states(trace_ref, slice(layer, layer + 1))[0]
                rows.append(states if with_gaps else states[:1])
            yield np.stack(rows)

    def _replay_group(
        self, runner: ModelRunner, with_gaps: bool, trace_refs: Sequence[TraceRef]
    ) -> list[Floats32]:
        """Replay some items, and return for each one the array that its file will hold."""
        traces = [trace_ref.trace() for trace_ref in trace_refs]

        # The instruction "" is needed twice: for the ordinary state, and in one of the pairs.
        @cache
        def states_under(instruction: str) -> Floats32:
            return self._replay(runner, traces, instruction)

        gaps = []
        if with_gaps:
            for positive, negative in INSTRUCTION_PAIRS.values():
                gaps.append(states_under(positive) - states_under(negative))
        ordinary_states = states_under("")
        states = np.stack([ordinary_states, *gaps], axis=2)  # [traces, layers, 1 or 4, d]
        return list(states)

    def _replay(self, runner: ModelRunner, traces: Sequence[Trace], instruction: str) -> Floats32:
        """Return the states [traces, layers, d] under one instruction.

        A trace's states are NaN if its prompt and its tokens together exceed the model's context.
        """
        sequences = []
        replayed_rows = []
        for row, trace in enumerate(traces):
            prompt = self._prompt(trace, instruction)
            tokens = trace.token_ids.tolist()
            if not self.scoring.recorder.fits_context(len(prompt) + len(tokens)):
                continue
            answer_start = 0
            if trace.thinking:  # The answer begins after the marker.
                marker_index = trace.readout  # The read-out is taken at the marker's last token.
                # If no token follows the marker, start at the marker, to avoid an empty mean.
                answer_start = min(marker_index + 1, len(tokens) - 1)
            # The mean covers the positions that predict `tokens[answer_start:]`. The last token
            # predicts nothing, so it is not fed in.
            sequences.append(ForcedSequence.from_answer(prompt, tokens[:-1], answer_start))
            replayed_rows.append(row)

        replayed_states = mean_states(runner, sequences)
        _, n_layers, width = replayed_states.shape
        states = np.full((len(traces), n_layers, width), np.nan, np.float32)
        states[replayed_rows] = replayed_states
        return states

    def _prompt(self, trace: Trace, instruction: str) -> list[int]:
        """Return the tokens of a trace's prompt, with an instruction put before the question."""
        if not instruction:
            return list(trace.prompt_ids.tolist())
        item = trace.item
        # The gold enters only the gaps, which are used for fitting, and never an ordinary state.
        main_gold = item.golds[0] if item.golds else ""
        instruction = instruction.format(gold=main_gold)  # As in "The correct answer is {gold}."

        prompt_encoder = self.scoring.recorder.prompt_encoder(self.scoring.setup)
        position = 0
        if prompt_encoder.has_ready_made_prompts:
            # A built-in task's prompt is raw text that may hold examples and chat turns. The
            # instruction goes right before the question, or at the start if `rfind` returns -1.
            position = max(0, item.prompt.rfind(item.question))
        text = f"{item.prompt[:position]}{instruction}\n\n{item.prompt[position:]}"
        if not item.messages:
            # `prompt_encoder.encode` would cut off the start of a built-in task's prompt that
            # leaves no room for the budget. That could remove the instruction, so we bypass it.
            return prompt_encoder.chat.encode(text)
        # The item is a conversation, which is never cut. `text` replaces its last message.
        return prompt_encoder.encode(with_prompt(item, text))


def _states_artifact(trace_ref: TraceRef) -> Artifact:
    """Return the file of an item's states. Its folder is named by a hash of the instructions."""
    artifact_kind = f"features/{digest(INSTRUCTION_PAIRS)[:12]}"
    return trace_ref.cell.artifact(artifact_kind, trace_ref.item.id, trace_ref.key, ".safetensors")


def _read_states(trace_ref: TraceRef, layers: slice) -> Floats32:
    """Read some layers of an item's states, which must have been stored."""
    states = _states_artifact(trace_ref).read_array(layers)
    assert states is not None
    return states
