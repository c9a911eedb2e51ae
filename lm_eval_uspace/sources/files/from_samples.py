"""Read the `samples_*.jsonl` files that lm-eval's `--log_samples` writes, for `uspace import`.

A log has each item's prompt, its answer as text, and the task's own verdicts. It has no tokens and
no log-probabilities, so every score but the length needs a replay. A task with `repeats` has
several answers to each item, which are called *samples*. The first samples of all items form one
group (a `SavedAnswers`), the second samples form the next group, and so on.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, Item, ItemSet
from lm_eval_uspace.data.logs import LoggedItem, SampleLog, read_logs
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.store.settings import LM_EVAL_LOG_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.spool import Spool

logger = logging.getLogger(__name__)

_WHY_NO_LOGPROBS = "a log holds only text, and so `length` is in characters"
"""A clause for a message that tells the user why a logged answer has no log-probabilities."""
RepeatsGrader = Callable[[SampleLog], list[dict[str, LoggedItem]]]
"""A function that grades each sample of a log with `repeats` separately.

In its result, `result[sample][item_id]` is the logged item with the verdicts on that sample.
"""


def read_samples(
    files: list[Path], seed: int, spool: Spool, grade_repeats: RepeatsGrader
) -> Iterator[SavedAnswers]:
    """Yield the answers of each log that has generated text, and warn of the other logs.

    `seed` is used for a log that does not state its own. `spool` is the temporary file that holds
    the answers, since they may not fit in memory.
    """
    skipped_file_notes: list[str] = []  # `read_logs` appends a sentence for each file it skips.
    logs = read_logs(files, skipped_file_notes, spool)
    for note in skipped_file_notes:
        logger.warning("%s", note)
    for log in logs:
        if _ranks_options(log):
            # Such a log needs no import, because a report can read its log-likelihoods directly.
            message = "%s ranks options and generates nothing. `uspace report` reads it as it is."
            logger.warning(message, log.path)
            continue
        items_by_sample = grade_repeats(log) if log.repeats > 1 else [log.items]
        has_own_seed = log.seed != ""
        log_seed = int(log.seed) if has_own_seed else seed
        yield from _sample_groups(log, items_by_sample, log_seed, spool)


def _ranks_options(log: SampleLog) -> bool:
    """Return whether the model ranked any item's options, instead of writing an answer."""
    # Only for such an item is `response` a dict, which holds the options' log-likelihoods.
    return any(isinstance(logged.response, dict) for logged in log.items.values())


def _sample_groups(
    log: SampleLog, items_by_sample: list[dict[str, LoggedItem]], seed: int, spool: Spool
) -> list[SavedAnswers]:
    """Convert one log into a group of answers for each sample."""
    first_item = next(iter(log.items.values()))
    # `read_texts` fetches an item's texts and `gen_kwargs` from the spool. All items of a task have
    # the same `gen_kwargs`, so only the first item is read.
    gen_kwargs = first_item.read_texts().gen_kwargs
    if not isinstance(gen_kwargs, dict):  # lm-eval always logs a dict, so the file is damaged.
        raise UspaceError(
            f"{log.path} does not say how it was generated. Use the file exactly as lm-eval's "
            "--log_samples wrote it."
        )
    # The task's tuple of items is left empty, because each answer is stored together with its item.
    task = TaskItems(log.task, (), _item_set(log))
    groups = [
        SavedAnswers(
            kind=LM_EVAL_LOG_IMPORT,
            model=log.model,
            task=task,
            seed=seed,
            sample=sample,
            gen_kwargs=gen_kwargs,
            results=log.results,
            logged=logged_items,
        )
        for sample, logged_items in enumerate(items_by_sample)
    ]
    for item_id in log.items:
        # lm-eval duplicates some requests so that all its processes get the same number. An item
        # can thus have more answers than there are groups. `zip` drops the extra ones at the end.
        for group, answer in zip(groups, _item_completions(log, item_id), strict=False):
            group.answers.append(SpooledAnswer.from_answer(answer, spool))
    return groups


def _item_set(log: SampleLog) -> ItemSet:
    """Describe the set of items in a log."""
    # All answers to an item carry the same `item`, so the first is enough.
    items = (_item_completions(log, item_id)[0].item for item_id in log.items)
    # The number of items in the whole task, before any `--limit`. 0 if the results lack it.
    task_size = log.results.get("n-samples", {}).get(log.task, {}).get("original", 0)
    is_part_of_task = len(log.items) < task_size
    return ItemSet(
        source=f"{BUILTIN_TASK_PREFIX}{log.task}, from its logged samples",
        size=len(log.items),
        left_out=0,  # No row was dropped for lacking a question or a gold.
        ids_sha256=ids_sha256(log.items),
        content_sha256=_list_digest([item.id, item.prompt, item.gold] for item in items),
        is_paper=False,  # These are not the items that the paper used.
        # A report merges the parts of a task that have the same `part_of`. Logs belong together
        # if the model was asked in the same way, which is what `setup_hash` identifies.
        part_of=log.setup_hash if is_part_of_task else "",
    )


def _list_digest(rows: Iterable[list[str]]) -> str:
    """Return the SHA-256 of these rows as one JSON list, holding only one row in memory at a time.

    The result equals the SHA-256 of `json.dumps(list(rows))`.
    """
    checksum = hashlib.sha256(b"[")
    for index, row in enumerate(rows):
        separator = ", " if index else ""
        checksum.update((separator + json.dumps(row)).encode())
    checksum.update(b"]")
    return checksum.hexdigest()


def _item_completions(log: SampleLog, item_id: str) -> list[ItemCompletion]:
    """Return an `ItemCompletion` for each of one item's answers in the log."""
    where = f"{log.path}, line {log.items[item_id].line}"
    logged = log.items[item_id].read_texts()
    messages = _chat_messages(logged.prompt)
    if messages:
        prompt = json.dumps(messages, ensure_ascii=False)
        question = messages[-1]["content"]
    elif isinstance(logged.prompt, str):
        prompt = question = logged.prompt
    else:
        raise UspaceError(f"{where} has a prompt that is neither text nor chat messages.")
    # A log does not state the item's kind, so we assume "short".
    item = Item(id=item_id, kind="short", question=question, prompt=prompt, gold=logged.target)
    answers = []
    for text in logged.answers:
        # A log does not state how an answer ended, so we assume that it was not truncated.
        completion = Completion.from_text(
            text, finish="stop", length=len(text), why_no_logprobs=_WHY_NO_LOGPROBS
        )
        answers.append(ItemCompletion(item, completion, where, messages))
    return answers


def _chat_messages(prompt: object) -> list[Json] | None:
    """Return the chat messages in a logged prompt, or None if it holds none.

    lm-eval's chat clients log the messages as one JSON string inside a list, as in
    `['[{"role": "user", "content": "Hi"}]']`. A plain list of messages is also accepted.
    """
    if not isinstance(prompt, list) or not prompt:
        return None
    try:
        messages = json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt
        if all(isinstance(message["content"], str) for message in messages):
            return list(messages)
    except (ValueError, TypeError, KeyError):  # The list holds something other than messages.
        pass
    return None
