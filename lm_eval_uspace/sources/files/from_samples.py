"""lm-eval's logged samples: each item's prompt, its answer as text, and the task's verdicts."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK, Item, ItemSet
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
    notes: list[str] = []
    logs = read_logs(files, notes, with_texts=True)
    for note in notes:
        logger.warning("%s", note)
    for log in logs:
        if all(isinstance(one.answer, str) for one in log.items.values()):
            yield _saved(log, seed)
        else:
            message = "%s ranks options and generates nothing. `uspace report` reads it as it is."
            logger.warning(message, log.path)


def _saved(log: SampleLog, seed: int) -> SavedAnswers:
    answers = [_answer(log, item_id, logged) for item_id, logged in log.items.items()]
    content = digest([[one.item.id, one.item.prompt, one.item.gold] for one in answers])
    source = f"{BUILTIN_TASK}{log.task}, from its logged samples"
    whole = log.results.get("n-samples", {}).get(log.task, {}).get("original", 0)
    part_of = log.setup if len(answers) < whole else ""
    item_set = ItemSet(
        source, len(answers), 0, ids_sha256(log.items), content, is_paper=False, part_of=part_of
    )
    gen_kwargs = next(iter(log.items.values())).gen_kwargs
    if not isinstance(gen_kwargs, dict):
        raise UspaceError(f"{log.path} does not say how it was generated. Copy it again.")
    return SavedAnswers(
        SAMPLES,
        log.model,
        TaskItems(log.task, (), item_set),
        int(log.seed or seed),
        answers,
        gen_kwargs=gen_kwargs,
        results=log.results,
        logged=log.items,
    )


def _answer(log: SampleLog, item_id: str, logged: LoggedItem) -> ItemCompletion:
    where = f"{log.path}, line {logged.line}"
    prompt, messages = logged.prompt, _messages(logged.prompt)
    if not (messages or isinstance(prompt, str)):
        raise UspaceError(f"{where} has a prompt that is neither text nor chat messages.")
    text = json.dumps(messages, ensure_ascii=False) if messages else prompt
    item = Item(
        item_id, "short", messages[-1]["content"] if messages else text, text, logged.target
    )
    completion = Completion.from_text(logged.answer, "stop", len(logged.answer), NO_NUMBERS)
    return ItemCompletion(item, completion, where, messages)


def _messages(prompt: object) -> list[Json] | None:
    """lm-eval's chat clients log them as a list that holds their JSON."""
    if not (isinstance(prompt, list) and prompt):
        return None
    try:
        messages = json.loads(prompt[0]) if isinstance(prompt[0], str) else prompt
        return list(messages) if all(isinstance(m["content"], str) for m in messages) else None
    except (ValueError, TypeError, KeyError):
        return None
