"""The `Label` class, and the two hashes by which a label is matched to answers.

A label applies to an answer if either hash is equal:

- `label_key` covers the question, the system instruction, the wording and the answer's text. A
  label therefore normally carries over to another budget, seed, basis or gold.
- `gold_key` covers the golds in place of the wording, so a label can carry over to another wording.

Both hashes are stored, so what they cover must not change.

An *imported* answer was generated elsewhere and read from a file. It is either matched to an item
of a task, or its item is made from its saved request.
"""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from lm_eval_uspace.data import prompts
from lm_eval_uspace.data.item import SYSTEM_ROLES, Item
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest

HASH_LENGTH = 24
"""The number of hexadecimal digits in a label's id, and in each hash that this module returns."""
_JSON_NAME_BY_FIELD = {"file_name": "by", "source": "reason"}
"""The fields of `Label` that are stored under another name, which older releases also use."""
_YES_OR_NO = ("yes", "no", "true", "false")
"""Golds that say little about the question: two different questions often share them by chance."""
_PLACEHOLDER_TASK = "imported"
"""The task name of the imported answers that belong to no task."""


class Place(NamedTuple):
    """The address of one stored answer. The field names are stored."""

    run: str
    """The run's fingerprint."""
    task: str
    items: str
    """A hash of the task's items, which tells versions of the task apart."""
    seed: int
    item_id: str
    answer: str
    """A hash of the question's text and options, and of the answer's text."""

    @classmethod
    def from_trace(cls, cell: Cell, trace: Trace) -> "Place":
        """Return the place of a trace in a cell."""
        return cls(
            run=cell.run.fingerprint,
            task=cell.task,
            items=cell.items.content_sha256[:HASH_LENGTH],
            seed=cell.seed,
            item_id=trace.item.id,
            answer=digest([trace.item.text_identity, trace.answer.strip()])[:HASH_LENGTH],
        )


@dataclass(frozen=True)
class Label:
    """A person's statement on whether an answer is right. Once stored, it is never changed."""

    id: str
    """The label is stored as `<id>.json`. A copy in another run folder has the same id."""
    key: str
    """The `label_key` of the labelled answers."""
    correct: bool | None
    """Whether the answer is right. None withdraws the earlier labels."""
    date: str
    """When the label was stored, in ISO format and UTC. It can be "" for an older release."""
    file_name: str
    """The name of the user's file that the label was read from, such as "answers.csv"."""
    source: str
    """A phrase that tells a person where the label was read, such as "line 7 of answers.csv"."""
    given_for: tuple[Place, ...]
    """The places of the answers that the person was looking at. Empty if they are unknown."""
    gold_key: str = ""
    """The `gold_key` of the labelled answers, or "" if they have none."""
    prediction: str | None = None
    """What the grading rule had read out of the answer when it was labelled, if anything."""
    is_rating: bool = False
    """Whether the label came with the answer from a service's log, as a thumbs-up does."""

    @classmethod
    def from_json(cls, stored: Json) -> "Label":
        """Return the label that `to_json` stored."""
        places = tuple(Place(**place) for place in stored["given_for"])
        fields = {**stored, "given_for": places}
        for name, json_name in _JSON_NAME_BY_FIELD.items():
            fields[name] = fields.pop(json_name)
        return cls(**fields)

    def to_json(self) -> Json:
        """Return the label in the form in which it is stored."""
        fields = asdict(self)
        stored = {_JSON_NAME_BY_FIELD.get(name, name): value for name, value in fields.items()}
        stored["given_for"] = [place._asdict() for place in self.given_for]
        return stored


class Instructions(NamedTuple):
    """The system instruction and the wording that an item was asked under.

    `label_key` hashes this tuple, so the order of its fields must not change.
    """

    system: str
    """The system instruction, or "" if none is known."""
    wording: str
    """The wording, or "" for the task's default."""
    candidates: list[object]
    """The possible values of `system` or `wording`, if the true one is unknown. Normally empty.

    This happens if imported requests differ from each other, and we cannot tell which was the
    item's. None stands for a request without a system instruction.
    """


def label_key(cell: Cell, trace: Trace) -> str:
    """Return a hash of the question, its `Instructions` and the answer's text."""
    item = trace.item
    instructions = instructions_of(cell, item)
    parts: list[object] = [_question_hash(item), instructions, trace.answer.strip()]
    if cell.items.is_builtin:
        parts += [cell.task, _builtin_prompt_identity(cell, item)]

    # An import may not have kept the question's text, its earlier messages or its instructions.
    is_request_incomplete = (
        not item.question or item.has_lost_messages or bool(instructions.candidates)
    )
    if is_request_incomplete:
        # Equal answers may then reply to different requests, so they must not share a label.
        parts += [cell.run.model, cell.task, cell.seed, item.id]
    return digest(parts)[:HASH_LENGTH]


def gold_key(cell: Cell, trace: Trace) -> str:
    """Return a hash of the question, the system instruction, the golds and the answer's text.

    Two wordings can ask different things about one text, as "Is this spam?" and "Is this urgent?"
    do. We take equal golds as evidence that they ask the same thing. The result is "" if the golds
    give no such evidence, or if the question's text or `Instructions` are unknown.
    """
    item = trace.item
    if not item.golds or any(gold.strip().lower() in _YES_OR_NO for gold in item.golds):
        return ""
    instructions = instructions_of(cell, item)
    if not item.question or instructions.candidates:
        return ""
    parts = [_question_hash(item), instructions.system, item.golds, trace.answer.strip()]
    return digest(parts)[:HASH_LENGTH]


def _question_hash(item: Item) -> str:
    """Return a hash of the question with its options, passage, placed columns and earlier messages.

    The item's own system instruction is left out, because `Instructions` has it.
    """
    if _own_system_instruction(item):
        item = replace(item, messages=item.messages[1:])
    return item.identity


def _builtin_prompt_identity(cell: Cell, item: Item) -> str:
    """Return a text that identifies how a built-in task prompts the item, under any seed."""
    # For a built-in task, `unworded_sha256` hashes the task without its few-shot examples, which
    # differ between seeds. It is "" for a zero-shot task, for which the prompt itself serves.
    return cell.items.unworded_sha256 or item.prompt


def instructions_of(cell: Cell, item: Item) -> Instructions:
    """Return the system instruction and the wording that an item was asked under."""
    system = _system_instruction(cell, item)
    candidates = _system_instruction_candidates(cell, item)

    wording = cell.items.wording
    overriding_wordings = _overriding_wordings(cell, item)
    if len(overriding_wordings) == 1:
        wording = overriding_wordings[0]
    elif len(overriding_wordings) > 1:  # We cannot tell which of them was the item's.
        candidates += overriding_wordings

    # White space is collapsed, so that it makes no difference to a key.
    return Instructions(
        system=" ".join(system.split()), wording=" ".join(wording.split()), candidates=candidates
    )


def _sent_values(cell: Cell, setting: str) -> list:
    """Return the distinct values of a setting in a run's imported requests, or [] without any."""
    return cell.run.manifest.get("requests", {}).get(setting, [])


def _system_instruction(cell: Cell, item: Item) -> str:
    """Return the run's system instruction, followed by the item's own if that is different."""
    sent = _sent_values(cell, "prompt.system")  # None stands for a request without one.
    is_same_in_all_requests = len(sent) == 1
    of_requests = sent[0] if is_same_in_all_requests else None
    of_run = of_requests or cell.run.settings.system
    of_item = _own_system_instruction(item)
    texts = [of_run] if of_run else []
    if of_item and of_item != of_run:
        texts.append(of_item)
    return " ".join(texts)


def _own_system_instruction(item: Item) -> str:
    """Return the system instruction that opens the item's earlier messages, or "" for none."""
    earlier_messages = item.messages[:-1]  # The last message is the question.
    if earlier_messages and earlier_messages[0].get("role") in SYSTEM_ROLES:
        return str(earlier_messages[0]["content"])
    return ""


def _system_instruction_candidates(cell: Cell, item: Item) -> list[object]:
    """Return all imported system instructions if we cannot tell which was the item's, else []."""
    sent = _sent_values(cell, "prompt.system")
    if len(sent) <= 1:
        return []
    if item.has_lost_messages:  # Only the request's last message was stored.
        return list(sent)
    is_made_from_request = cell.task == _PLACEHOLDER_TASK
    if is_made_from_request:  # The item has its request's messages, with any system instruction.
        return []
    if _own_system_instruction(item):
        return []
    return list(sent)  # The item comes from a task, and says nothing about its request.


def _overriding_wordings(cell: Cell, item: Item) -> list[str]:
    """Return the wordings of imported requests for the item's kind, if they are not the task's.

    The result is [] if no requests were imported, or if they were worded as the task words them.
    """
    sent = [wording for kind, wording in _sent_values(cell, "wording") if kind == item.kind]
    if not sent:
        return []
    if cell.task == _PLACEHOLDER_TASK:  # The question is the whole message, wording included.
        return []
    return [] if _are_task_wordings(sent, item, cell.items.wording) else sent


def _are_task_wordings(sent_wordings: list[str], item: Item, user_wording: str) -> bool:
    """Return whether the sent wordings include the task's wording for this item, and no others.

    Variants that the task may use for its other items are tolerated, such as one with a passage.
    `user_wording` is the wording that the user set for the task, or "" for the default.
    """
    item_wording = prompts.wording_of(item, user_wording)
    if item_wording not in sent_wordings:
        return False

    # By default, one task can mix plain short questions with yes/no questions. Do not restrict this
    # list to short items: that could change `label_key`, so that stored labels stop matching.
    default_variants = [prompts.WORDINGS["short"], prompts.YES_NO_WORDING]
    variants = [user_wording] if user_wording else default_variants
    variants_with_passage = [prompts.with_passage_field(wording) for wording in variants]
    tolerated = {item_wording, *variants, *variants_with_passage}
    return all(wording in tolerated for wording in sent_wordings)
