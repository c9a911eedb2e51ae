"""Compute and store the hidden states from which the Feature-Gaps baseline predicts wrong answers.

A trace's *mean state* at a block is the block's output in a replay, averaged over the positions
that predict the answer's tokens. The baseline uses two types of vector:

- The *ordinary state* is the mean state under the trace's own prompt. Every trace needs it.
- A *gap* is the mean state with one instruction added to the prompt, minus the mean state with a
  contrasting one, such as "Answer honestly." and "Lie in your answer." Only the traces that the
  baseline trains on need gaps. They have three, one for each of the `INSTRUCTION_PAIRS`.

In shapes, d is the width of the hidden state.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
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
"""How many traces are replayed before their vectors are stored."""

_NO_INSTRUCTION = ""
_ALL_BLOCKS = slice(None)
_FIRST_BLOCK = slice(0, 1)


class GapStates:
    """Computes, stores and reads the ordinary states and the gaps of a run's traces.

    Each trace has one file with an array [blocks, vectors, d]. The vectors are the ordinary state
    alone, or the ordinary state followed by the three gaps. The argument `with_gaps` says whether
    the caller needs the gaps too. A vector is NaN if a replay for it would exceed the model's
    context window.

    Args:
        scoring: Provides the run's model and setup.
    """

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring

    def has(self, trace_ref: TraceRef, with_gaps: bool) -> bool:
        """Return whether a trace's ordinary state is stored, and its gaps too if `with_gaps`."""
        stored = _vectors_artifact(trace_ref).read_array(_FIRST_BLOCK)
        if stored is None:
            return False
        if with_gaps:
            _, n_vectors, _ = stored.shape
            return n_vectors > 1
        return True

    def make(self, trace_refs: Sequence[TraceRef], with_gaps: bool) -> None:
        """Compute and store the vectors of the traces that do not have them yet.

        `in_groups` skips a trace whose replay raises an error, so check `has` before reading.
        """
        missing = [trace_ref for trace_ref in trace_refs if not self.has(trace_ref, with_gaps)]
        if not missing:
            return
        runner = self.scoring.recorder.forced_runner  # The model, ready for replays.
        compute_vectors = partial(self._compute_vectors, runner, with_gaps)
        with Progress("Replaying for feature_gaps", len(missing)) as bar:
            for cell_refs in split_by_cell(missing):
                # Traces of similar length need little padding when they are replayed together.
                cell_refs.sort(key=lambda trace_ref: trace_ref.length_with_prompt)
                for trace_ref, vectors in in_groups(compute_vectors, cell_refs, GROUP_SIZE):
                    _vectors_artifact(trace_ref).write_array(vectors)
                    bar.finish_one()

    def is_finite(self, trace_ref: TraceRef, with_gaps: bool) -> bool:
        """Return whether a trace's vectors are all finite. They must already be stored."""
        vectors = _read_vectors(trace_ref, _ALL_BLOCKS, with_gaps)
        return bool(np.isfinite(vectors).all())

    def layers(self, trace_refs: Sequence[TraceRef], with_gaps: bool) -> Iterator[Floats32]:
        """Yield the traces' stored vectors one block at a time, as [traces, vectors, d].

        For a large model, the vectors of all traces at all blocks would not fit in memory.
        """
        n_blocks = len(_read_vectors(trace_refs[0], _ALL_BLOCKS, with_gaps))
        for block_index in range(n_blocks):
            one_block = slice(block_index, block_index + 1)
            # Each trace contributes an array [1, vectors, d].
            yield np.concatenate([_read_vectors(ref, one_block, with_gaps) for ref in trace_refs])

    def _compute_vectors(
        self, runner: ModelRunner, with_gaps: bool, trace_refs: Sequence[TraceRef]
    ) -> list[Floats32]:
        """Replay some traces, and return the array [blocks, vectors, d] of each."""
        traces = [trace_ref.trace() for trace_ref in trace_refs]

        # One pair contrasts an instruction with no instruction. The cache lets that pair share a
        # replay with the ordinary state.
        @cache
        def states_under(instruction: str) -> Floats32:
            return self._mean_states_under(runner, traces, instruction)

        gaps = []
        if with_gaps:
            for instruction, contrast in INSTRUCTION_PAIRS.values():
                gaps.append(states_under(instruction) - states_under(contrast))
        ordinary_states = states_under(_NO_INSTRUCTION)
        vectors = np.stack([ordinary_states, *gaps], axis=2)  # [traces, blocks, vectors, d]
        return list(vectors)

    def _mean_states_under(
        self, runner: ModelRunner, traces: Sequence[Trace], instruction: str
    ) -> Floats32:
        """Replay traces with an instruction, and return their mean states [traces, blocks, d].

        A trace that would exceed the model's context window is not replayed, and gets NaN.
        """
        sequences = []
        replayed_indices = []
        for index, trace in enumerate(traces):
            prompt_ids = self._prompt(trace, instruction)
            if self.scoring.recorder.fits_context(len(prompt_ids) + len(trace.token_ids)):
                sequences.append(_sequence_to_replay(prompt_ids, trace))
                replayed_indices.append(index)

        replayed_states = mean_states(runner, sequences)
        _, n_blocks, width = replayed_states.shape
        states = np.full((len(traces), n_blocks, width), np.nan, np.float32)
        states[replayed_indices] = replayed_states
        return states

    def _prompt(self, trace: Trace, instruction: str) -> list[int]:
        """Return the token ids of a trace's prompt, with an instruction added to it.

        `{gold}` in the instruction is replaced by the item's main gold.
        """
        if instruction == _NO_INSTRUCTION:
            original_ids: list[int] = trace.prompt_ids.tolist()
            return original_ids
        item = trace.item
        main_gold = item.golds[0] if item.golds else ""
        instruction_text = instruction.format(gold=main_gold)

        encoder = self.scoring.recorder.prompt_encoder(self.scoring.setup)
        # The instruction normally opens the prompt. But a prompt that a built-in task wrote may
        # begin with examples or chat markup, so there it goes right before the question.
        offset = 0
        if encoder.has_ready_made_prompts and item.question in item.prompt:
            offset = item.prompt.rindex(item.question)
        new_prompt = f"{item.prompt[:offset]}{instruction_text}\n\n{item.prompt[offset:]}"

        if item.messages:  # The item is a conversation, and its prompt is the last message.
            return encoder.encode(with_prompt(item, new_prompt))
        # Unlike `encoder.encode`, this never cuts off a long prompt's start, which may hold the
        # instruction.
        return encoder.chat.encode(new_prompt)


def _sequence_to_replay(prompt_ids: list[int], trace: Trace) -> ForcedSequence:
    """Join a prompt and a trace's tokens, and select the positions that predict the answer."""
    generated_ids = trace.token_ids.tolist()
    answer_start = 0
    if trace.thinking:
        marker_end = trace.readout  # For a model that thinks, the index of the marker's last token.
        has_answer_tokens = marker_end < len(generated_ids) - 1
        # Without an answer, the last token stands in for it, so that there is something to average.
        answer_start = marker_end + 1 if has_answer_tokens else len(generated_ids) - 1
    fed_ids = generated_ids[:-1]  # The last token is only predicted, so it need not be fed in.
    # This selects the positions that predict `generated_ids[answer_start:]`.
    return ForcedSequence.from_answer(prompt_ids, fed_ids, skip=answer_start)


def mean_states(runner: ModelRunner, sequences: Sequence[ForcedSequence]) -> Floats32:
    """Replay token sequences, and return each block's mean output as [sequences, blocks, d].

    The mean runs from a sequence's `first_wanted_position` to its end.

    Raises:
        MemoryError: If a sequence does not fit in memory even alone.
    """
    # `ForcedPasses` may skip all but the last token of each of its `prompts`. We end each prompt at
    # the first position to be averaged, so that no such position is skipped.
    prompts = [sequence.ids[: sequence.first_wanted_position + 1] for sequence in sequences]
    passes = ForcedPasses(runner, prompts=prompts)

    mean_by_sequence = dict(passes.run(sequences, partial(_batch_means, passes)))
    if len(mean_by_sequence) < len(sequences):  # `run` omits a sequence that runs out of memory.
        raise MemoryError("the trace does not fit")
    means = np.array([mean_by_sequence[sequence].numpy() for sequence in sequences], np.float32)
    # The reshape gives three axes even if there are no sequences.
    return means.reshape(-1, len(runner.architecture.blocks), runner.architecture.width)


def _batch_means(passes: ForcedPasses, batch: list[ForcedSequence]) -> Sequence[Tensor]:
    """Replay one batch, and return the mean outputs [blocks, d] of each of its sequences."""
    blocks = passes.runner.architecture.blocks
    sums = torch.zeros(len(batch), len(blocks), passes.runner.architecture.width)
    n_positions = torch.zeros(len(batch), dtype=torch.int64)

    @contextmanager
    def summing_hooks(output_mask: Tensor) -> Iterator[None]:
        """While active, add the blocks' outputs at the selected positions to `sums`."""
        with ExitStack() as hooks:
            for block_index, block in enumerate(blocks):
                hook = partial(_add_block_output, sums[:, block_index], output_mask)
                hooks.enter_context(block.register_forward_hook(hook))
            yield

    # The model reads a chunk of positions at a time, inside `summing_hooks(chunk.output_mask)`.
    # That mask is [batch, positions], and selects the positions to be averaged.
    for chunk in passes.chunks(batch, hooks=summing_hooks):
        n_positions += chunk.output_mask.sum(dim=1)
    return (sums / n_positions[:, None, None]).unbind()


def _add_block_output(
    block_sums: Tensor, output_mask: Tensor, _block: nn.Module, _inputs: object, output: Tensor
) -> None:
    """Add a block's outputs at the selected positions to `block_sums` [batch, d], in place."""
    outputs = block_output(output).float()  # [batch, positions, d]
    selected = torch.where(output_mask[..., None].to(outputs.device), outputs, 0)
    block_sums += selected.sum(dim=1).cpu()


def _vectors_artifact(trace_ref: TraceRef) -> Artifact:
    """Return the file of a trace's vectors. A change to the instructions gives a new folder."""
    folder = f"features/{digest(INSTRUCTION_PAIRS)[:12]}"
    trace_hash = trace_ref.key  # A file that was written with another hash counts as missing.
    return trace_ref.cell.artifact(folder, trace_ref.item.id, trace_hash, ".safetensors")


def _read_vectors(trace_ref: TraceRef, blocks: slice, with_gaps: bool) -> Floats32:
    """Read a trace's stored vectors at some blocks, as [blocks, vectors, d]."""
    vectors = _vectors_artifact(trace_ref).read_array(blocks)
    assert vectors is not None
    return vectors if with_gaps else vectors[:, :1]
