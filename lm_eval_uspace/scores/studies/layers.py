"""The layer study: A-cone and U-Lens of the same answers, with a basis fitted at each block."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.architecture import block_output
from lm_eval_uspace.model.engine.forced import ForcedPasses, ForcedSequence
from lm_eval_uspace.scores.baselines.context import ScoringContext
from lm_eval_uspace.scores.baselines.method import MethodResult, Results, ScoringMethod
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, by_cell, total_tokens
from lm_eval_uspace.scores.single_pass import think_entropy
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.stored_scores import STUDIES
from lm_eval_uspace.store.trace import cone_norm
from lm_eval_uspace.utils.files import Json

USUAL_BLOCKS = 8
GROUP = 1024


class LayerStudy(ScoringMethod):
    name, root, passes = "layers", STUDIES, 1

    def __init__(self, scoring: ScoringContext) -> None:
        super().__init__(scoring)
        scoring.changes["lens"] = "fit"  # A published lens or a stored basis is of one block.
        self.recorder = scoring.recorder
        architecture = self.recorder.spec.architecture
        self.papers_block = architecture.readout_block(None)
        chosen = self.options.blocks or self._usual_blocks(len(architecture.blocks))
        self.blocks = sorted({architecture.readout_block(block) for block in chosen})

    def _usual_blocks(self, count: int) -> list[int]:
        """Evenly spread, with the nearest moved to the paper's."""
        spread = {count * step // (USUAL_BLOCKS + 1) for step in range(1, USUAL_BLOCKS + 1)}
        nearest = min(spread, key=lambda block: abs(block - self.papers_block))
        return [*spread - {nearest}, self.papers_block]

    def value_names(self) -> list[str]:
        return [f"{score}@{block}" for block in self.blocks for score in ("a_cone", "ulens")]

    def settings(self, cell: Cell) -> Json:
        recipe = self.recorder.basis_maker.recipe
        return {"blocks": self.blocks, "papers_block": self.papers_block, "basis": recipe}

    def estimate(self, cases: Sequence[TraceRef]) -> str:
        maker = self.recorder.basis_maker
        return (
            f"a fit at each of the blocks {', '.join(map(str, self.blocks))} that has none cached "
            f"({len(maker.passages)} passages, with the words' passes shared), and one replay of "
            f"{total_tokens(cases):,} tokens"
        )

    def compute(self, cases: Sequence[TraceRef]) -> Results:
        bases = self._bases()
        for own in by_cell(cases):
            passes = ForcedPasses(self.recorder.reader, [case.prompt_ids.tolist() for case in own])
            for start in range(0, len(own), GROUP):
                scripts = {}
                for case in own[start : start + GROUP]:
                    trace = case.trace()
                    tokens = trace.token_ids[: trace.readout + 1].tolist()
                    scripts[ForcedSequence.of(trace.prompt_ids.tolist(), tokens)] = (
                        case,
                        think_entropy(trace),
                    )
                for script, states in passes.run([*scripts], partial(self._last_states, passes)):
                    case, entropy = scripts[script]
                    cones = cone_norm(np.einsum("bd,bdk->bk", states.numpy(), bases))
                    yield case, MethodResult(np.outer(cones, [1, entropy]).ravel().tolist())

    def _bases(self) -> np.ndarray:
        """[blocks, d, 4] The run's own block keeps its basis, if that was fitted the same way."""
        run, maker = self.scoring.run, self.recorder.basis_maker
        own = {run.block: run.basis} if run.settings.basis == maker.recipe else {}
        lacking = [block for block in self.blocks if block not in own]
        made = maker.at_blocks(lacking, lambda: self.recorder.loaded.model)
        return np.array([own[b] if b in own else made[b].matrix.numpy() for b in self.blocks])

    def _last_states(self, passes: ForcedPasses, batch: list[ForcedSequence]) -> list[Tensor]:
        """For each script, [blocks, d] at its last token."""
        architecture, outputs = passes.runner.architecture, {}
        states = torch.zeros(len(batch), len(self.blocks), architecture.width)
        ends = torch.tensor([len(script.ids) - 1 for script in batch])

        def keep(place: int, _module: object, _inputs: object, output: Tensor) -> None:
            outputs[place] = block_output(output).clone()

        with ExitStack() as hooks:
            for place, block in enumerate(self.blocks):
                hooks.enter_context(
                    architecture.blocks[block].register_forward_hook(partial(keep, place))
                )
            for chunk in passes.chunks(batch):
                columns = ends - chunk.start
                rows = ((columns >= 0) & (columns < chunk.wanted.shape[1])).nonzero()[:, 0]
                for place, output in outputs.items():
                    states[rows, place] = output[rows, columns[rows]].float().cpu()
        return list(states)
