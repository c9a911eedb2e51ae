"""`Label`, which is one entry in an answer's history of labels, and `label_key`.

A label says whether an answer is right for what the model was asked. Its *key* is therefore a hash
of the whole question, the system instruction, the wording and the answer's text. A label applies to
every answer with the same key, even under another budget, seed, basis or gold. A second hash, the
`gold_key`, includes the golds instead of the wording. With that hash, a label also applies where
the same question, with the same golds, was asked in another wording.

`labels.py` stores labels and looks them up. Keys are stored, so what they hash must not change.
"""

from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from lm_eval_uspace.data import prompts
from lm_eval_uspace.data.item import SYSTEM_ROLES, Item
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest

HASH_LENGTH = 24
"""The number of hexadecimal digits in a label's key and in its id."""
_STORED_NAMES = {"file_name": "by", "source": "reason"}
"""The fields of `Label` that have another name in its file. Older releases use these names too."""
_YES_OR_NO = ("yes", "no", "true", "false")
"""Golds that say little about the question: two different questions often share them by chance."""
_NO_TASK = "imported"
"""The task name of answers that were imported without a task."""


class Place(NamedTuple):
    """Where exactly one answer is stored."""

    run: str
    """The run's fingerprint."""
    task: str
    items: str
    """The start of the hash of the cell's set of items."""
    seed: int
    item_id: str
    answer: str
    """A hash of the question's and the answer's text. It changes if the answer is replaced."""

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
    """A person's verdict on an answer, or its withdrawal. Once stored, it is never changed."""

    id: str
    """Names the label's file. A copy in another run folder has the same id."""
    key: str
    """The `label_key` of the answers that the label applies to."""
    correct: bool | None
    """Whether the answer is right. None withdraws the earlier labels."""
    date: str
    """When it was stored, in ISO format and UTC. Empty for a label from an older release."""
    file_name: str
    """The name of the file that it came from."""
    source: str
    """Its position in that file, such as "line 7 of answers.csv"."""
    given_for: tuple[Place, ...]
    """The answers that the person was looking at. Empty if that is no longer known."""
    gold_key: str = ""
    """The `gold_key` of those answers."""
    prediction: str | None = None
    """What the grading rule extracted from the answer, such as an option's letter."""
    is_rating: bool = False
    """Whether it came with the answer from a service's log, as a thumbs-up does."""

    @classmethod
    def from_json(cls, stored: Json) -> "Label":
        """Return the label that `to_json` stored."""
        places = tuple(Place(**place) for place in stored["given_for"])
        fields = {**stored, "given_for": places}
        for name, stored_name in _STORED_NAMES.items():
            fields[name] = fields.pop(stored_name)
        return cls(**fields)

    def to_json(self) -> Json:
        """Return the contents of the label's file."""
        stored = {_STORED_NAMES.get(name, name): value for name, value in asdict(self).items()}
        stored["given_for"] = [place._asdict() for place in self.given_for]
        return stored


class Instructions(NamedTuple):
    """What a model was told in addition to the question."""

    system: str
    """The system instruction, or "" if there was none."""
    wording: str
    """The user's template for the prompt, or "" if the task's default wording was used."""
    possibilities: list[object]
    """The system instructions or wordings that this answer may have been asked under.

    The list is normally empty. It is filled if an imported run's requests had several instructions
    or wordings, and it is unknown which of them this answer's request had.
    """


def label_key(cell: Cell, trace: Trace) -> str:
    """Return a hash of the question, its instructions and the answer's text."""
    item = trace.item
    instructions = instructions_of(cell, item)
    # `identity` is a hash of the question with its options, passage and earlier messages. The
    # system message is left out, because it is already in `instructions`.
    question = _without_system_message(item).identity
    parts: list[object] = [question, instructions, trace.answer.strip()]
    if cell.items.is_builtin:
        parts += [cell.task, _built_in_instructions(cell, item)]
    is_partly_unknown = not item.question or item.has_lost_messages or instructions.possibilities
    if is_partly_unknown:
        # An import did not keep all that was asked: the question, its earlier messages, or which
        # instructions it had. So the key is made unique to this one answer.
        parts += [cell.run.model, cell.task, cell.seed, item.id]
    return digest(parts)[:HASH_LENGTH]


def _built_in_instructions(cell: Cell, item: Item) -> str:
    """Return a text that changes with a built-in task's instructions, but not with the seed."""
    # For a built-in task, "unworded" means only "without the few-shot examples that were drawn".
    hash_without_examples = cell.items.unworded_sha256  # "" if the task is zero-shot.
    if hash_without_examples:
        # A few-shot prompt would not do, since each seed draws its own examples.
        return hash_without_examples
    return item.prompt


def gold_key(cell: Cell, trace: Trace) -> str:
    """Return a hash like `label_key` that has the golds in place of the wording, or "" for none.

    Another wording can ask something else about the same text, as "Is this spam?" and "Is this
    urgent?" do. Equal golds show that two wordings ask the same thing. The result is "" if there is
    no gold, if a gold is a word such as yes or no, which is too often equal by chance, or if the
    question's text or instructions are unknown.
    """
    item = trace.item
    if not item.golds or any(gold.strip().lower() in _YES_OR_NO for gold in item.golds):
        return ""
    instructions = instructions_of(cell, item)
    if not item.question or instructions.possibilities:
        return ""
    # An item with lost messages can still have a gold key: its `identity` then includes its id,
    # which tells apart two conversations that end in the same message.
    question = _without_system_message(item).identity
    return digest([question, instructions.system, item.golds, trace.answer.strip()])[:HASH_LENGTH]


def instructions_of(cell: Cell, item: Item) -> Instructions:
    """Return the system instruction and the wording that an item was asked under.

    For generated answers, the run's settings have the system instruction, and the cell has the
    wording. For imported answers, the manifest lists the distinct values in their saved requests.
    """
    requests = cell.run.manifest.get("requests", {})
    has_task = cell.task != _NO_TASK
    possibilities: list[object] = []

    run_system = cell.run.settings.system
    sent_systems = requests.get("prompt.system", [])
    message_system = _system_message(item)
    if len(sent_systems) == 1:
        # All requests had the same system message. The entry is None if they all had none.
        run_system = sent_systems[0] or run_system
    elif len(sent_systems) > 1:
        # The requests had different system messages. This item's is unknown in two cases:
        # - An older release stored only the last message of its request (`has_lost_messages`).
        # - The item was loaded from a task, not from its request, and has no system message.
        is_task_item_without_system = has_task and not message_system
        if item.has_lost_messages or is_task_item_without_system:
            possibilities += sent_systems
    system_texts = [run_system] if run_system else []
    if message_system and message_system != run_system:
        system_texts.append(message_system)
    system = " ".join(system_texts)

    wording = cell.items.wording
    # Each entry is a pair of a kind of question and a wording that was used for that kind.
    sent_wordings = [text for kind, text in requests.get("wording", []) if kind == item.kind]
    # If the saved requests differ from the task's wording, use the wording that was really sent.
    # An item without a task does not need this, since its question is the whole message as sent.
    if has_task and sent_wordings and not _matches_task_wording(sent_wordings, item, wording):
        if len(sent_wordings) == 1:
            wording = sent_wordings[0]
        else:
            possibilities += sent_wordings

    # White space is collapsed, so that it makes no difference to a key.
    return Instructions(
        system=" ".join(system.split()),
        wording=" ".join(wording.split()),
        possibilities=possibilities,
    )


def _matches_task_wording(sent_wordings: list[str], item: Item, user_wording: str) -> bool:
    """Return whether saved requests were worded as their task would have worded them.

    `sent_wordings` must include this item's wording. It also covers the task's other items, which
    the task may word differently: some may have a passage, or be yes-or-no questions.

    Args:
        sent_wordings: The distinct wordings of the requests for items of this item's kind.
        item: The item that was asked.
        user_wording: The wording that the user set for the task, or "" for the default.
    """
    wording_for_item = prompts.wording_of(item, user_wording)
    if wording_for_item not in sent_wordings:
        return False

    if user_wording:
        task_wordings = [user_wording]
    else:
        # Stored keys depend on this exact list. Do not extend it, even for choice or math items.
        task_wordings = [prompts.WORDINGS["short"], prompts.YES_NO_WORDING]
    with_passage = [prompts.with_passage_field(wording) for wording in task_wordings]
    expected = {wording_for_item, *task_wordings, *with_passage}
    return all(wording in expected for wording in sent_wordings)


def _system_message(item: Item) -> str:
    """Return the text of the system message that opens the item's conversation, or ""."""
    # `history` is `messages` without the last message.
    if item.history and item.history[0].get("role") in SYSTEM_ROLES:
        return str(item.history[0]["content"])
    return ""


def _without_system_message(item: Item) -> Item:
    return replace(item, messages=item.messages[1:]) if _system_message(item) else item
