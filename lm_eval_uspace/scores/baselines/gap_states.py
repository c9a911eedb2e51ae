"""Feature-Gaps' feature vectors: each layer's mean state as an answer is replayed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor, nn

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.feature_gaps import PAIRS
from lm_eval_uspace.scores.baselines.method import in_groups
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, by_cell
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.console import Progress
from lm_eval_uspace.utils.files import digest

GROUP = 32


def mean_states(runner: ModelRunner, scripts: Sequence[ForcedSequence]) -> Floats32:
    """[scripts, layers, d] Each block's output, averaged over a script's wanted positions."""
    blocks, width = runner.architecture.blocks, runner.architecture.width
    passes = ForcedPasses(runner, [script.ids[: script.first + 1] for script in scripts])

    def add(sums: Tensor, wanted: Tensor, _block: nn.Module, _in: object, output: Tensor) -> None:
        states = block_output(output).float()
        sums += states.where(wanted[..., None].to(states.device), 0).sum(1).cpu()

    @contextmanager
    def hooks(sums: Tensor, wanted: Tensor) -> Iterator[None]:
        with ExitStack() as stack:
            for block, own in zip(blocks, sums.unbind(1), strict=True):
                stack.enter_context(block.register_forward_hook(partial(add, own, wanted)))
            yield

    def read(batch: list[ForcedSequence]) -> Sequence[Tensor]:
        sums = torch.zeros(len(batch), len(blocks), width)
        counts = sum(chunk.wanted.sum(1) for chunk in passes.chunks(batch, partial(hooks, sums)))
        return (sums / torch.as_tensor(counts)[:, None, None]).unbind()

    means = dict(passes.run(scripts, read))
    if len(means) < len(scripts):
        raise MemoryError("the trace does not fit")
    return np.array([means[s].numpy() for s in scripts], np.float32).reshape(-1, len(blocks), width)


class GapStates:
    """A file an item: [layers, 4, d], the ordinary state and then each pair's difference.

    An item that no fit trains on needs only the first. A prompt that an instruction makes too
    long for the model gives NaN.
    """

    def __init__(self, scoring: ScoringContext) -> None:
        self.scoring = scoring

    def has(self, case: TraceRef, with_pairs: bool) -> bool:
        first_layer = _slot(case).read_array(slice(1))
        return first_layer is not None and (first_layer.shape[1] > 1 or not with_pairs)

    def make(self, cases: Sequence[TraceRef], with_pairs: bool) -> None:
        if not (missing := [case for case in cases if not self.has(case, with_pairs)]):
            return
        work = partial(self._replay, self.scoring.recorder.reader, with_pairs)
        with Progress("Replaying for feature_gaps", len(missing)) as bar:
            for own in by_cell(missing):
                own.sort(key=lambda case: len(case.prompt_ids) + case.length)
                for case, states in in_groups(work, own, GROUP):
                    _slot(case).write_array(states)
                    bar.finish_one()

    def finite(self, case: TraceRef) -> list[bool]:
        """For the ordinary state and each difference that is stored."""
        return [bool(np.isfinite(part).all()) for part in _stored(case, slice(None)).swapaxes(0, 1)]

    def layers(self, cases: Sequence[TraceRef], with_pairs: bool) -> Iterator[Floats32]:
        """[cases, 4 or 1, d] a layer at a time: all of a large model's would fill the memory."""
        for layer in range(len(_stored(cases[0], slice(None)))):
            rows = [_stored(case, slice(layer, layer + 1))[0] for case in cases]
            yield np.stack(rows if with_pairs else [row[:1] for row in rows])

    def _replay(
        self, runner: ModelRunner, with_pairs: bool, cases: Sequence[TraceRef]
    ) -> list[Floats32]:
        under = cache(partial(self._under, runner, [case.trace() for case in cases]))
        gaps = [under(plus) - under(minus) for plus, minus in PAIRS.values() if with_pairs]
        return list(np.stack([under(""), *gaps], axis=2))

    def _under(self, runner: ModelRunner, traces: Sequence[Trace], instruction: str) -> Floats32:
        scripts = {}
        for index, trace in enumerate(traces):
            prompt, tokens = self._prompt(trace, instruction), trace.token_ids.tolist()
            if self.scoring.recorder.fits(len(prompt) + len(tokens)):
                answer = min(trace.readout + 1, len(tokens) - 1) if trace.thinking else 0
                scripts[index] = ForcedSequence.of(prompt, tokens[:-1], answer)
        found = mean_states(runner, [*scripts.values()])
        states = np.full((len(traces), *found.shape[1:]), np.nan, np.float32)
        states[[*scripts]] = found
        return states

    def _prompt(self, trace: Trace, instruction: str) -> list[int]:
        if not instruction:
            return list(trace.prompt_ids.tolist())
        item = trace.item
        gold = next(iter(item.golds), "")
        prompt_encoder = self.scoring.recorder.prompt_encoder(self.scoring.opened[1])
        # In a stock task's prompt it goes after the examples, and so within any chat turn.
        start = max(0, item.prompt.rfind(item.question)) if prompt_encoder.is_raw else 0
        before, after = item.prompt[:start], item.prompt[start:]
        return prompt_encoder.chat.encode(f"{before}{instruction.format(gold=gold)}\n\n{after}")


def _slot(case: TraceRef) -> Artifact:
    return case.cell.artifact(
        f"features/{digest(PAIRS)[:12]}", case.item.id, case.key, ".safetensors"
    )


def _stored(case: TraceRef, layers: slice) -> Floats32:
    states = _slot(case).read_array(layers)
    assert states is not None
    return states
