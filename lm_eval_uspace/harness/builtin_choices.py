"""Record a built-in multiple-choice task, in which the model ranks options and generates nothing.

lm-eval makes one request for the log-likelihood of each option. The results for an item are stored
together as one artifact, a JSON record, so that an interrupted run resumes and a report can score
the choice. A record has these fields:

- `id`: the item's id.
- `logprobs`: a list with the log-likelihood of each request's option.
- `greedy`: a list that says for each request whether greedy decoding would generate its option.
- `options`: the number of options. It is half the number of requests if the task has the metric
  `acc_mutual_info`, for which lm-eval requests each option with and without the question.
- `texts`: the options' texts.
- `question`: a hash of the question and the options' texts.

The last three come from `BuiltinTaskRecording.describe_options`.
"""

import logging
from collections.abc import Callable, Iterator

from lm_eval.api.model import LM

from lm_eval_uspace.data.draw import shuffled
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording, RecordedSample
from lm_eval_uspace.scores.choices import CHOICES_ARTIFACT_KIND
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

ITEMS_PER_CALL = 256
"""How many items go to the model in one call. An interruption loses at most this many records."""


def rank_options(
    task: BuiltinTaskRecording, cell: Cell, load_hf_model: Callable[[], LM]
) -> list[tuple[float, bool]]:
    """Answer a task's log-likelihood requests, computing only the results that are not yet stored.

    Args:
        task: The task, whose `requests` maps each item's id to its requests. This function sets
            `task.samples`.
        cell: Where the records are stored.
        load_hf_model: Returns lm-eval's `hf` model, and loads the weights on the first call only.
            It is not called if everything is stored.

    Returns:
        For each request in order, the option's log-likelihood, and whether greedy decoding would
        have generated that option.
    """
    # Store the ids of all requested items, so that a report can detect an unfinished run.
    cell.plan(task.requests.keys())
    artifacts = {}
    records = {}
    for item_id, requests in task.requests.items():
        # A request's `args` are its prompt and the option's text.
        requests_hash = digest([request.args for request in requests])
        artifacts[item_id] = cell.artifact(CHOICES_ARTIFACT_KIND, item_id, requests_hash)
        record = _find_record(artifacts[item_id], cell)
        if record:
            records[item_id] = record

    # A record from an earlier release may lack the options' texts. Add them to the stored file.
    for item_id, record in records.items():
        completed_record = record | task.describe_options(item_id)
        if completed_record != record:
            artifacts[item_id].write(completed_record)

    # Shuffle the items, so that an interrupted run has records for a random sample of them.
    missing_ids = shuffled(artifacts.keys() - records.keys())
    logger.info("%s: %d to score, %d already done.", cell.name, len(missing_ids), len(records))
    for start in range(0, len(missing_ids), ITEMS_PER_CALL):
        batch_ids = missing_ids[start : start + ITEMS_PER_CALL]
        for item_id, record in _compute_records(task, batch_ids, load_hf_model()):
            artifacts[item_id].write(record)
            records[item_id] = record

    # The task later grades these responses, and stores the verdicts in `cell`. `task.samples` has
    # one entry for each time that the items were answered, which for ranked options is only once.
    responses = {item_id: records[item_id]["logprobs"] for item_id in task.requests}
    task.samples = [RecordedSample(cell, responses)]
    results: list[tuple[float, bool]] = []
    for item_id in task.requests:
        results += zip(records[item_id]["logprobs"], records[item_id]["greedy"], strict=True)
    return results


def _compute_records(
    task: BuiltinTaskRecording, item_ids: list[str], model: LM
) -> Iterator[tuple[str, Json]]:
    """Send these items' requests to the model in one call, and yield each item's id and record."""
    requests = []
    for item_id in item_ids:
        requests += task.requests[item_id]
    results = iter(model.loglikelihood(requests))
    for item_id in item_ids:
        item_results = [next(results) for _ in task.requests[item_id]]
        record = {
            "id": item_id,
            "logprobs": [logprob for logprob, _ in item_results],
            "greedy": [is_greedy for _, is_greedy in item_results],
            **task.describe_options(item_id),
        }
        yield item_id, record


def _find_record(artifact: Artifact, cell: Cell) -> Json | None:
    """Return an item's stored record, or None if there is none for exactly these requests.

    Within a run, log-likelihoods depend only on the requests. So if this cell lacks the record, the
    run's other cells of the same task are searched, such as those of other seeds. A record that is
    found there is copied into this cell.
    """
    record = artifact.read()
    if record:
        return record
    task_folder = cell.path.parents[1]  # A cell's path ends in <task>/<items' hash>/seed-<seed>.
    for path in task_folder.glob(f"*/seed-*/{CHOICES_ARTIFACT_KIND}/{artifact.path.name}"):
        # `artifact.key` is the hash of the requests. `read` returns None if the stored key differs.
        record = Artifact(path, artifact.key).read()
        if record:
            artifact.write(record)
            return record
    return None
