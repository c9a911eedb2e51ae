"""Read the `samples_*.jsonl` files that lm-eval's `--log_samples` writes, for `uspace import`.

A log has each item's prompt, its answer as text, and the task's own verdicts. It has no tokens and
no log-probabilities, so every score but the length needs a replay.
"""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, Item, ItemSet
from lm_eval_uspace.data.logs import LoggedItem, SampleLog, read_logs
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.store.settings import SAMPLES
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

logger = logging.getLogger(__name__)

NO_NUMBERS = "a log holds only text, and so `length` is in characters"


def read_samples(files: list[Path], seed: int) -> Iterator[SavedAnswers]:
    """Yield the answers of each log that has generated text, and warn of the other logs.

    `seed` is used for a log that does not state its own.
    """
    notes: list[str] = []
    logs = read_logs(files, notes, with_texts=True)
    for note in notes:
        logger.warning("%s", note)
    for log in logs:
        if all(isinstance(logged.answer, str) for logged in log.items.values()):
            yield _saved_answers(log, seed)
        else:
            message = "%s ranks options and generates nothing. `uspace report` reads it as it is."
            logger.warning(message, log.path)


def _saved_answers(log: SampleLog, seed: int) -> SavedAnswers:
    """Convert one log, with a description of its set of items."""
    answers = [_item_completion(log, item_id, logged) for item_id, logged in log.items.items()]
    items = [answer.item for answer in answers]
    task_size = log.results.get("n-samples", {}).get(log.task, {}).get("original", 0)
    item_set = ItemSet(
        source=f"{BUILTIN_TASK_PREFIX}{log.task}, from its logged samples",
        size=len(items),
        left_out=0,
        ids_sha256=ids_sha256(log.items),
        content_sha256=digest([[item.id, item.prompt, item.gold] for item in items]),
        is_paper=False,
        # Logs of parts of one evaluation share the hash `log.setup`, so a report can join them.
        part_of=log.setup if len(items) < task_size else "",
    )
    first_item = next(iter(log.items.values()))
    gen_kwargs = first_item.gen_kwargs  # All items of a task have the same ones.
    if not isinstance(gen_kwargs, dict):
        raise UspaceError(f"{log.path} does not say how it was generated. Copy it again.")
    return SavedAnswers(
        kind=SAMPLES,
        model=log.model,
        task=TaskItems(log.task, (), item_set),
        seed=int(log.seed or seed),
        answers=answers,
        gen_kwargs=gen_kwargs,
        results=log.results,
        logged=log.items,
    )


def _item_completion(log: SampleLog, item_id: str, logged: LoggedItem) -> ItemCompletion:
    """Convert one logged sample. A chat's prompt is stored as the JSON of its messages."""
    where = f"{log.path}, line {logged.line}"
    messages = _chat_messages(logged.prompt)
    if messages:
        prompt = json.dumps(messages, ensure_ascii=False)
        question = messages[-1]["content"]
    elif isinstance(logged.prompt, str):
        prompt = question = logged.prompt
    else:
        raise UspaceError(f"{where} has a prompt that is neither text nor chat messages.")
    item = Item(id=item_id, kind="short", question=question, prompt=prompt, gold=logged.target)
    completion = Completion.from_text(
        logged.answer, finish="stop", length=len(logged.answer), why=NO_NUMBERS
    )
    return ItemCompletion(item, completion, where, messages)


def _chat_messages(prompt: object) -> list[Json] | None:
    """Return the chat messages in a logged prompt, or None if it holds none.

    lm-eval's chat clients log a list with a single JSON string. A plain list of messages is also
    accepted.
    """
    if not isinstance(prompt, list) or not prompt:
        return None
    try:
        messages = json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt
        if all(isinstance(message["content"], str) for message in messages):
            return list(messages)
    except (ValueError, TypeError, KeyError):
        pass
    return None
