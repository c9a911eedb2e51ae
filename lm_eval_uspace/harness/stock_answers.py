"""Answering a recorded stock task's requests, from the run folder or through the recorder."""

import logging
from collections.abc import Callable

from lm_eval.models.huggingface import HFLM

from lm_eval_uspace.files import Json, digest
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.models.like_hf import task_marker, task_setup
from lm_eval_uspace.models.setup import Setup
from lm_eval_uspace.models.subject import Subject
from lm_eval_uspace.scores.choices import SHELF, choice_outcome
from lm_eval_uspace.scores.outcome import unfit_status
from lm_eval_uspace.scores.single_pass import score
from lm_eval_uspace.traces.cell import Cell
from lm_eval_uspace.traces.store import Slot

logger = logging.getLogger(__name__)

# Thinking models take a few hundred tokens on the easiest questions, and thousands on most.
ENOUGH_TO_THINK = 2048
# Items whose options are scored in one call, and so the most that an interruption loses.
CHOICES_AT_ONCE = 256


def setup_of(task: StockTask, subject: Subject) -> Setup:
    """Says now what would spoil the run."""
    prompt, gen_kwargs = next(iter(task.requests.values()))[0].args
    templated = bool(task.options.get("apply_chat_template"))
    system, begun = task.options.get("system_instruction"), bool(task.task.config.gen_prefix)
    marker = task_marker(subject, prompt, templated=templated, system=system, begun=begun)
    setup = task_setup(subject, gen_kwargs, marker, templated=templated)
    budget = setup.generation.budgets["short"]
    if marker and budget < ENOUGH_TO_THINK and not setup.generation.think_budget:
        logger.warning(
            "This model thinks, and %s gives it a budget of only %d tokens, so most answers will "
            "be truncated. Raise it with --gen_kwargs max_gen_toks=N, or turn thinking off.",
            task.name,
            budget,
        )
    prompts = (setup.chat.encode(request.args[0]) for (request,) in task.requests.values())
    if cut := sum(len(ids) > setup.prompt_room for ids in prompts):
        message = (
            "%d prompts of %s lose their start, as under hf: only %d tokens fit beside the budget."
        )
        logger.warning(message, cut, task.name, setup.prompt_room)
    return setup


def read_answers(task: StockTask, cell: Cell) -> list[str]:
    """Once every item has its trace."""
    answers = []
    for item_id in task.requests:
        trace = cell.read(item_id)
        answers.append(trace.answer)
        status = unfit_status(trace.finish, trace.thinking, trace.markers, len(trace.token_ids))
        task.responses[item_id], task.scores[item_id] = trace.answer, (status, score(trace))
    return answers


def rank_options(
    task: StockTask, cell: Cell, stock: Callable[[], HFLM]
) -> list[tuple[float, bool]]:
    """Each request's log-likelihood and whether it is greedy, by `hf`'s own code."""
    cell.plan(task.requests)
    slots = {
        item_id: cell.slot(SHELF, item_id, digest([request.args for request in requests]))
        for item_id, requests in task.requests.items()
    }
    records = {
        item_id: record for item_id, slot in slots.items() if (record := _recover(slot, cell))
    }
    missing = [item_id for item_id in slots if item_id not in records]
    logger.info(
        "%s, seed %d: %d to score, %d already done.",
        task.name,
        cell.seed,
        len(missing),
        len(records),
    )
    for start in range(0, len(missing), CHOICES_AT_ONCE):
        some = missing[start : start + CHOICES_AT_ONCE]
        results = iter(
            stock().loglikelihood([one for item_id in some for one in task.requests[item_id]])
        )
        for item_id in some:
            logprobs, greedy = zip(*(next(results) for _ in task.requests[item_id]), strict=True)
            records[item_id] = {
                "id": item_id,
                "logprobs": [*logprobs],
                "greedy": [*greedy],
                "options": task.n_options(item_id),
            }
            slots[item_id].write(records[item_id])
    for item_id, record in records.items():
        task.responses[item_id], task.scores[item_id] = (
            record["logprobs"],
            choice_outcome(record["logprobs"][: record["options"]]),
        )
    return [
        pair
        for item_id in slots
        for pair in zip(records[item_id]["logprobs"], records[item_id]["greedy"], strict=True)
    ]


def _recover(slot: Slot, cell: Cell) -> Json | None:
    """Also from another seed or set of items, if it was for the very same requests."""
    if record := slot.read():
        return record
    for path in cell.path.parents[1].glob(f"*/seed-*/{SHELF}/{slot.path.name}"):
        if record := Slot(path, slot.key).read():
            slot.write(record)
            return record
    return None
