"""Give a saved request's system message to the run or to the question, whichever it belongs to.

An instruction such as "Answer briefly" is a setting of the run. But a service often puts a passage
for each question into the system message. That is part of the question, and stays out of the
manifest. `batches.py` decides which is the case, and `place_system_message` applies the decision.
"""

import re
from dataclasses import replace
from typing import NamedTuple

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import conversation_item
from lm_eval_uspace.sources.chat.source import ItemCompletion
from lm_eval_uspace.store.request_settings import RequestSettings
from lm_eval_uspace.utils.files import digest
from lm_eval_uspace.utils.sequences import common_prefix_length

SYSTEM_KEY = "prompt.system"
"""The key of the system message in a request's stored settings."""
# The end of a line or a sentence, or the colon after a heading such as "Passage". The last two
# characters are the full stop and the colon of Chinese and Japanese, which no space follows.
_BOUNDARY = re.compile(r"\n|[.:!?] |[\u3002\uff1a]")
# A frame's name, such as "per question (37+0, a1b2c3)": 37 characters before the passage, 0 after
# it, and a hash of both texts.
_FRAME_NAME = re.compile(r"per question \((?P<before>\d+)\+(?P<after>\d+), \w+\)")


class PassageFrame(NamedTuple):
    """The fixed text before and after the passage, in system messages that hold a passage.

    In "Use this: <passage> Be brief.", `before` is "Use this: " and `after` is "Be brief."
    """

    before: str
    after: str

    @classmethod
    def from_name(cls, name: str, message: str) -> "PassageFrame | None":
        """Recover a frame from its stored `name` and a message.

        The name gives the two lengths at which to cut the message, and a hash to check the result.
        Return None if `name` is not a frame's, or if the message does not have that frame.
        """
        lengths = _FRAME_NAME.fullmatch(name)
        if not lengths:
            return None
        passage_start = int(lengths["before"])
        passage_end = len(message) - int(lengths["after"])
        frame = cls(message[:passage_start], message[passage_end:])
        return frame if passage_start < passage_end and frame.name == name else None

    @property
    def name(self) -> str:
        """What a run's settings hold in place of the system message.

        It has the frame's lengths and hash, and not its text, which may include parts of passages.
        """
        return f"per question ({len(self.before)}+{len(self.after)}, {digest(self)[:6]})"

    def shared_with(self, message: str) -> "PassageFrame":
        """Return the part of this frame that a further message has too."""
        prefix_length = common_prefix_length(self.before, message)
        suffix_length = common_prefix_length(self.after[::-1], message[::-1])
        return PassageFrame(
            self.before[:prefix_length], self.after[len(self.after) - suffix_length :]
        )

    def in_whole_sentences(self) -> "PassageFrame":
        """Return the frame cut back to sentence boundaries.

        If all passages happen to begin with "The", the shared text is "Passage: The". The frame
        should be only "Passage: ".
        """
        ends_before = [boundary.end() for boundary in _BOUNDARY.finditer(self.before)]
        first_after = _BOUNDARY.search(self.after)
        return PassageFrame(
            before=self.before[: max(ends_before, default=0)],
            after=self.after[first_after.end() :] if first_after else "",
        )


class SystemMessageUse(NamedTuple):
    """Whether one run's system messages are its instruction, or belong to the questions."""

    is_per_question: bool = False
    """Whether they belong to the questions. Otherwise they are all the run's one instruction."""
    frame: PassageFrame | None = None
    """The fixed text around the passage in each message. None if the messages are the run's
    instruction, or if the task's items already show which part belongs to the question."""


def instruction_around(item: Item, message: str) -> str | None:
    """Return the instruction that is left of a system message without the item's own text.

    - If the whole message is one of the item's earlier messages, nothing is left: "".
    - If the message contains the item's passage, that becomes `{context}`: "Use this: {context}".
    - Otherwise None: the item does not show whether the message is an instruction.
    """
    if any(earlier["content"] == message for earlier in item.history):
        return ""
    if item.context and item.context in message:
        return message.replace(item.context, "{context}")
    return None


def place_system_message(
    answer: ItemCompletion, use: SystemMessageUse, *, has_task: bool
) -> ItemCompletion:
    """Return the answer with its system message in either its item or its request's settings.

    `has_task` says whether the item comes from a task. If not, the item was built from the
    request's messages, and so includes the system message.
    """
    if not answer.request or answer.request.system is None:
        return answer
    message = answer.request.system
    item = answer.item

    if not use.is_per_question:
        if not has_task:
            # Take the instruction out of the item, so that two runs with different instructions
            # are seen to have the same questions.
            messages = list(item.messages)
            contents = [earlier["content"] for earlier in messages]
            del messages[contents.index(message)]
            item = conversation_item(item.id, messages)
        return replace(answer, item=item)

    # The message belongs to the question. A task's item without a passage gets the one that was
    # sent. An item that was built from the messages holds it already.
    if use.frame and has_task and not item.context:
        passage = message.removeprefix(use.frame.before).removesuffix(use.frame.after)
        item = replace(item, context=passage)
    # Take the message out of this one request's settings. The run's settings are made in
    # `batches.py`, which puts the frame's name or the instruction in the message's place.
    settings = answer.request.known_values()  # A dict of the settings that the request shows.
    del settings[SYSTEM_KEY]
    return replace(answer, item=item, request=RequestSettings.from_json(settings))
