"""Fill a run folder: generate each trace that it does not hold yet."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from lm_eval_uspace.engine.job import Job, stream_seed
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.questions.item import Item
from lm_eval_uspace.recorder import Runner
from lm_eval_uspace.traces.cell import Cell, file_stem
from lm_eval_uspace.traces.run import Run

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Order:
    """The items wanted in one cell, with their prompts."""

    cell: Cell
    items: Sequence[Item]
    prompts: Sequence[list[int]]


def record(runner: Runner, run: Run, setup: Setup, orders: Sequence[Order]) -> None:
    """All cells share one batch, so that no task waits for another's longest trace."""
    owners: dict[Job, tuple[Cell, Item]] = {}
    for order in orders:
        cell, before = order.cell, len(owners)
        cell.plan(item.id for item in order.items)
        for item, prompt in zip(order.items, order.prompts, strict=True):
            if not cell.recover(item, prompt):
                job = setup.job(item, prompt, stream_seed(cell.seed, cell.task, item.id))
                job.stash = cell.path.resolve() / "generated" / f"{file_stem(item.id)}.json"
                owners[job] = cell, item
        new = len(owners) - before
        kept = len(order.items) - new
        logger.info(
            "%s, seed %d: %d to generate, %d already done.", cell.task, cell.seed, new, kept
        )
    width, vocab_size = runner.subject.anatomy.width, runner.subject.anatomy.vocab_size
    for job in runner.generate(run, list(owners), setup.sampling):
        cell, item = owners[job]
        cell.write(job.trace(cell.task, cell.seed, item, width=width, vocab_size=vocab_size))
