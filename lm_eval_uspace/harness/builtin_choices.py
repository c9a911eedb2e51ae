"""A recorded multiple-choice task: its options' log-likelihoods, stored or computed."""

import logging
from collections.abc import Callable

from lm_eval.api.model import LM

from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.scores.choices import SHELF
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

# Items whose options are scored in one call, and so the most that an interruption loses.
CHOICES_AT_ONCE = 256


def rank_options(
    task: BuiltinTaskRecording, cell: Cell, stock: Callable[[], LM]
) -> list[tuple[float, bool]]:
    """Each request's log-likelihood and whether it is greedy, by `hf`'s own code."""
    cell.plan(task.requests)
    slots = {
        item_id: cell.artifact(SHELF, item_id, digest([request.args for request in requests]))
        for item_id, requests in task.requests.items()
    }
    records = {
        item_id: record
        for item_id, artifact in slots.items()
        if (record := _recover(artifact, cell))
    }
    missing = shuffled(slots.keys() - records.keys())
    for item_id, record in records.items():  # A record may lack the options' texts.
        if (now := record | task.options_of(item_id)) != record:
            slots[item_id].write(now)
    logger.info("%s: %d to score, %d already done.", cell.name, len(missing), len(records))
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
                **task.options_of(item_id),
            }
            slots[item_id].write(records[item_id])
    task.responses = {item_id: records[item_id]["logprobs"] for item_id in slots}
    return [
        pair
        for item_id in slots
        for pair in zip(records[item_id]["logprobs"], records[item_id]["greedy"], strict=True)
    ]


def _recover(artifact: Artifact, cell: Cell) -> Json | None:
    """Also from another seed or set of items, if it was for the very same requests."""
    if record := artifact.read():
        return record
    for path in cell.path.parents[1].glob(f"*/seed-*/{SHELF}/{artifact.path.name}"):
        if record := Artifact(path, artifact.key).read():
            artifact.write(record)
            return record
    return None
