"""Match saved completions to their items, and collect them into groups.

The readers `from_completions` and `from_table` turn each line of a file into a `SavedLine`. An
`AnswerCollector` finds the line's item, checks it, and puts its answers into the *spool*, a
temporary file that keeps them out of memory. A *batch* is a file of requests that was sent to a
provider's batch API. A *choice* is one answer to a request. A request with `n` > 1 has several.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.passages import NO_PASSAGE_SETTING
from lm_eval_uspace.data.prompts import conversation_item
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.sources.chat.completion import Completion
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.sources.files.request_bodies import SavedRequest
from lm_eval_uspace.sources.files.requests import request_settings_of
from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.store.settings import COMPLETION_IMPORT
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.spool import Spool

_NO_TASK_NAME = "imported"
# The hashes are constants, so that answers which are imported later join the same cell.
NO_TASK = TaskItems(
    _NO_TASK_NAME,
    (),  # It has no items.
    ItemSet(
        source="imported answers",
        size=0,
        left_out=0,
        ids_sha256=digest(_NO_TASK_NAME),
        content_sha256=digest(_NO_TASK_NAME),
        is_paper=False,
    ),
)
"""The task of answers that are imported without `--tasks`. Only labels can grade them."""
_FAILED = Completion(content="", finish="stop", length=0, problem="the request failed")
"""The placeholder that is used as the completion of a failed request.

Its `problem` marks it as void, so it is never graded, whatever its `finish` says.
"""
_MADE_UP_ID_DIGITS = 16
"""If a file gives an answer no id, we use this many digits of a hash as its id."""


@dataclass(frozen=True)
class SavedLine:
    """What one record or row says about one request."""

    where: str
    """Its file and line, for messages."""
    choices: list[Completion | None]
    """The answers, which are samples of one question. An entry is None if it failed."""
    item_id: str
    """The id that the user gave the request, or ""."""
    server_id: str = ""
    """The id that the server gave its completion, such as `chatcmpl-1`, or ""."""
    request: SavedRequest | None = None
    question: str = ""
    """The question, where a table has it without the request."""
    model: str = ""
    """The model that wrote the answers, or "" if the line does not say."""
    seed: int | None = None
    """The seed that the line states, or None if it states none."""
    is_batch: bool = False
    """Whether the line comes from the output file of a batch."""
    label: bool | None = None
    """Whether the line's rating says that the answer is right, or None if there is no rating."""

    @property
    def messages(self) -> list[Json] | None:
        """The request's messages, if the line has a request."""
        return self.request.body["messages"] if self.request else None


class AnswerCollector:
    """Collects the lines of one file into a group for each model, seed and sample.

    `sample` is the index of a choice within its line, so it is 0 unless a request had `n` > 1.

    Args:
        file: The file. Its name is used as the model's name if a line names no model.
        task: The task that was answered, or `NO_TASK`.
        seed: The seed to use for a line that states no seed.
        spool: Where the answers are kept.
    """

    def __init__(self, file: Path, task: TaskItems, seed: int, spool: Spool) -> None:
        self.file = file
        self._task = task
        self._seed = seed
        self._spool = spool
        self._groups: dict[tuple[str, int, int], SavedAnswers] = {}

    @property
    def groups(self) -> list[SavedAnswers]:
        """The groups so far. A group whose model is "" holds only requests that gave no text."""
        return list(self._groups.values())

    def add(self, line: SavedLine) -> None:
        """Check a line, and add each of its choices to its group."""
        if line.label is not None and len(line.choices) > 1:
            raise UspaceError(
                f"{line.where} has one rating for {len(line.choices)} choices. Keep only the "
                "choice that was rated. Nothing was imported."
            )
        item = _item_without_task(line) if self._task is NO_TASK else self._item_of_task(line)
        settings = None  # They are unknown if the request was not saved.
        if line.request:
            task_wording = self._task.item_set.wording  # "" unless the user gave a template.
            # Read the sampling, system message and wording that the request used.
            settings = request_settings_of(item, line.request.body, task_wording)
        # `with_context_checked` detects a prompt that the server cut short, by comparing its token
        # count with the text that was sent. If the request was not saved, we assume that just the
        # question and its options were sent.
        sent_messages = line.messages or [{"content": item.question_with_options}]

        for sample, choice in enumerate(line.choices):
            completion = choice.with_context_checked(sent_messages) if choice else _FAILED
            answer = ItemCompletion(item, completion, line.where, line.messages, request=settings)
            spooled = replace(
                SpooledAnswer.from_answer(answer, self._spool),
                # True if the user or the task chose the id. Only such an id must be unique.
                has_chosen_id=bool(line.item_id) or self._task is not NO_TASK,
                # A raw prompt went to /v1/completions, which applies no chat template.
                has_raw_prompt=bool(line.request and line.request.has_raw_prompt),
                label=line.label,
            )
            group = self._group(line, sample)
            if choice:
                group.answers.append(spooled)
            else:
                group.failed.append(spooled)

    def _group(self, line: SavedLine, sample: int) -> SavedAnswers:
        """Return the group of one of a line's choices."""
        has_text = any(choice and not choice.is_blank for choice in line.choices)
        # A failed or blocked request often names no model, even if the file's other lines do. Its
        # model stays "", and `merging.py` later adds it to the group that it may belong to.
        model = line.model or (self.file.name if has_text else "")
        seed = self._seed if line.seed is None else line.seed
        key = (model, seed, sample)
        if key not in self._groups:
            self._groups[key] = SavedAnswers(
                COMPLETION_IMPORT, model, self._task, seed, sample=sample, file=self.file
            )
        self._groups[key].is_batch |= line.is_batch
        return self._groups[key]

    def _item_of_task(self, line: SavedLine) -> Item:
        """Find the task's item for a line, by the line's id or else by its prompt."""
        task = self._task
        item_id = line.item_id or line.server_id
        messages = line.messages or [{"content": line.question}]
        # An unknown id is normal in a service's log, so we then search by the prompt. In a batch,
        # the user chose the ids, so an unknown id is a mistake.
        if item_id not in task.by_id and not line.is_batch:
            asked_item = task.find_by_messages(messages)
            if asked_item:
                return asked_item
        prompt = messages[-1]["content"]  # "" if the line has neither a request nor a question.
        item = task.item(item_id, line.where)  # This raises an error if the id is unknown.
        has_answer = any(choice and not choice.is_void for choice in line.choices)
        _check_match(item, prompt, task, line.where, has_answer=has_answer)
        # An item's `background` is its passage and its earlier messages.
        if line.messages and item.background and not item.is_contained_in(line.messages):
            raise UspaceError(
                f"{line.where} was sent without the passage or the earlier messages of item "
                f"{item.id} of {task.name}, so it answers another question. If no request had the "
                f"passage, use the setting {NO_PASSAGE_SETTING}. Nothing was imported."
            )
        return item


def _item_without_task(line: SavedLine) -> Item:
    """Return an item that has a line's own question, and no gold."""
    messages = line.messages or [{"role": "user", "content": line.question}]
    item = conversation_item(line.item_id or line.server_id, messages)
    if item.id:
        return item
    # The line has no id, so one is made from its content. Importing it again then gives the same
    # id, and two different answers to one question get different ids.
    first_choice = line.choices[0]
    # A failed request has no text, so its position in the file is hashed instead.
    answer_text = first_choice.content if first_choice else line.where
    if item.has_earlier_turns:  # A conversation is identified by all of its messages.
        hashed = [*item.history, item.prompt, answer_text]
    else:  # A single question is identified by its prompt.
        hashed = [item.prompt, answer_text]
    return replace(item, id=digest(hashed)[:_MADE_UP_ID_DIGITS])


def _check_match(item: Item, prompt: str, task: TaskItems, where: str, *, has_answer: bool) -> None:
    """Raise an error unless the saved prompt, if there is one, asks the item's question.

    In a question file without ids, an item's id is its row number. One inserted row would then
    grade every later answer against the wrong gold. For such a file, the prompt is therefore
    required, and it must contain the options too.
    """
    ids_are_row_numbers = task.has_row_number_ids
    parts = (item.question, *item.options) if ids_are_row_numbers else (item.question,)
    if prompt and not all(part.strip() in prompt for part in parts):
        raise UspaceError(f"{where} was asked another question than item {item.id} of {task.name}.")
    # A request that failed or was refused is never compared with a gold, so it needs no prompt.
    if ids_are_row_numbers and has_answer and not prompt:
        raise UspaceError(
            f"{where} could be matched to row {item.id} only by its number: the file of questions "
            "has no column `id`, and the answer has no prompt to confirm the match. Add a column "
            "`id` that gives each question the id that it was sent with, or name the batch's input "
            "file too. Nothing was imported."
        )
