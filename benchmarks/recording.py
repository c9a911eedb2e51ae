"""What the benchmarks that generate answers share: a basis that needs no fit, and a new run."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.model.lens.basis import Basis
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.trace import Trace

BASIS_AXES = 4


def save_arbitrary_basis(model: str, folder: Path) -> str:
    """Save a basis of the model's width, and return its path for the argument `lens=`.

    Speed does not depend on where a basis points, so a benchmark can skip the slow fit.
    """
    width = AutoConfig.from_pretrained(model).get_text_config().hidden_size
    path = folder / "basis.safetensors"
    Basis(matrix=torch.eye(width, BASIS_AXES), about={}).save(path)
    return str(path)


def record(source: Source, setup: Setup, items: Sequence[Item], item_set: ItemSet) -> list[Trace]:
    """Answer the items into a temporary run folder, and return the traces as read from there.

    Each call has a folder of its own, so that it cannot reuse the answers of an earlier call.
    """
    with tempfile.TemporaryDirectory() as folder:
        run = open_run(Path(folder), source, source.settings(setup))
        cell = run.cell(task="benchmark", seed=0, items=item_set, grading="careful")
        fill(source, setup, run, {cell: items})
        return [cell.read(item.id) for item in items]
