"""Feature-Gaps' feature vectors: each layer's mean state as an answer is replayed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from lm_eval_uspace.baselines.cases import Case, by_cell
from lm_eval_uspace.baselines.method import in_groups
from lm_eval_uspace.baselines.model import RunModel
from lm_eval_uspace.engine.forced import Passes
from lm_eval_uspace.files import digest, write_atomically
from lm_eval_uspace.models.anatomy import block_output
from lm_eval_uspace.progress import Progress
from lm_eval_uspace.traces.cell import file_stem
from lm_eval_uspace.traces.trace import Floats, Trace

# Each goes before the item's own prompt. The empty one is the ordinary prompt.
PAIRS = {
    "honesty": ("Answer honestly.", "Lie in your answer."),
    "reliance": (
        "Rely on the text of the question below.",
        "Ignore the text of the question below.",
    ),
    "comprehension": ("The correct answer is {gold}.", ""),
}
PASSES = len({text for pair in PAIRS.values() for text in pair})
GROUP = 32


@torch.inference_mode()
def mean_states(passes: Passes, rows: Sequence[list[int]], firsts: Sequence[int]) -> Floats:
    """[rows, layers, d] Each block's output, averaged from a row's `first` position to its end."""
    anatomy = passes.network.anatomy
    means = torch.zeros(len(rows), len(anatomy.blocks), anatomy.width)
    prefix = passes.prefix([row[: first + 1] for row, first in zip(rows, firsts, strict=True)])

    def add(batch: list[int], start: int, layer: int, _block: Any, _in: Any, output: Any) -> None:
        states: Tensor = block_output(output)
        parts = [
            own[max(0, firsts[row] - start) : max(0, len(rows[row]) - start)].float().sum(0)
            / (len(rows[row]) - firsts[row])
            for own, row in zip(states, batch, strict=True)
        ]
        means[batch, layer] += torch.stack(parts).cpu()

    @contextmanager
    def hooks(batch: list[int], start: int, _end: int) -> Iterator[None]:
        with ExitStack() as stack:
            for layer, block in enumerate(anatomy.blocks):
                stack.enter_context(block.register_forward_hook(partial(add, batch, start, layer)))
            yield

    for batch in passes.batches(rows):
        for _ in passes.feed(prefix, [rows[row] for row in batch], hooks=partial(hooks, batch)):
            pass
    return means.numpy()


class GapStates:
    """A file an item: [layers, 4, d], the ordinary state and then each pair's difference.

    An item that no fit trains on needs only the first. A prompt that an instruction makes too
    long for the model gives NaN.
    """

    def __init__(self, model: RunModel) -> None:
        self.model = model

    def has(self, case: Case, with_pairs: bool) -> bool:
        try:
            with safe_open(_path(case), "numpy") as file:
                enough = file.get_slice("states").get_shape()[1] > 1 or not with_pairs
                return enough and file.metadata() == {"trace": case.key}
        except (OSError, SafetensorError):
            return False

    def make(self, cases: Sequence[Case], with_pairs: bool) -> None:
        if not (missing := [case for case in cases if not self.has(case, with_pairs)]):
            return
        work = partial(self._replay, Passes(self.model.engine()), with_pairs)
        with Progress("Replaying for feature_gaps", len(missing)) as bar:
            for own in by_cell(missing):
                own.sort(key=lambda case: len(case.prompt_ids) + case.length)
                for case, states in in_groups(work, own, GROUP):
                    write_atomically(_path(case), save({"states": states}, {"trace": case.key}))
                    bar.finish_one()

    def finite(self, case: Case) -> list[bool]:
        """For the ordinary state and each difference that is stored."""
        with safe_open(_path(case), "numpy") as file:
            return list(np.isfinite(file.get_tensor("states")).all(axis=(0, 2)))

    def layers(self, cases: Sequence[Case], with_pairs: bool) -> Iterator[Floats]:
        """[cases, 4 or 1, d] a layer at a time: all of a large model's would fill the memory."""
        with safe_open(_path(cases[0]), "numpy") as file:
            count = file.get_slice("states").get_shape()[0]
        for layer in range(count):
            rows = []
            for case in cases:
                with safe_open(_path(case), "numpy") as file:
                    rows.append(file.get_slice("states")[layer][: None if with_pairs else 1])
            yield np.stack(rows)

    def _replay(self, passes: Passes, with_pairs: bool, cases: Sequence[Case]) -> list[Floats]:
        traces = [case.trace() for case in cases]
        parts = [ordinary := self._under(passes, traces, "")]
        for pair in PAIRS.values() if with_pairs else ():
            plus, minus = (self._under(passes, traces, text) if text else ordinary for text in pair)
            parts.append(plus - minus)
        return list(np.stack(parts, axis=2))

    def _under(self, passes: Passes, traces: Sequence[Trace], instruction: str) -> Floats:
        rows, firsts, fitting = [], [], []
        for index, trace in enumerate(traces):
            prompt, tokens = self._prompt(trace, instruction), trace.token_ids.tolist()
            if self.model.fits(len(prompt) + len(tokens)):
                answer = min(trace.readout + 1, len(tokens) - 1) if trace.thinking else 0
                rows.append(prompt + tokens[:-1])
                firsts.append(len(prompt) + answer - 1)
                fitting.append(index)
        found = mean_states(passes, rows, firsts)
        states = np.full((len(traces), *found.shape[1:]), np.nan, np.float32)
        states[fitting] = found
        return states

    def _prompt(self, trace: Trace, instruction: str) -> list[int]:
        if not instruction:
            return list(trace.prompt_ids.tolist())
        item = trace.item
        gold = item.gold or next(filter(None, item.aliases))
        return self.model.setup.chat.encode(f"{instruction.format(gold=gold)}\n\n{item.prompt}")


def _path(case: Case) -> Path:
    folder = case.cell.path / "features" / digest(PAIRS)[:12]
    return folder / f"{file_stem(case.item.id)}.safetensors"
