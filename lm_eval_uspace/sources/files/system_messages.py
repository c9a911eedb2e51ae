"""Store an imported request's system message either as a run setting or as part of the question.

An instruction such as "Answer briefly" is a setting of the run. But a service often puts each
question's passage into the system message. Such a message is stored with the item, and not in the
manifest. `batches.py` decides between the two, and `place_system_message` applies the decision.

The fixed text around the passage in such a message is called its *frame*.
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
# Matches the end of a line, of a sentence, or of a heading such as "Passage: ". U+3002 and U+FF1A
# are the full stop and the colon of Chinese and Japanese, which are written without a space.
_BOUNDARY = re.compile(r"\n|[.:!?] |[\u3002\uff1a]")
# A frame's name, such as "per question (37+0, a1b2c3)": 37 characters before the passage, 0 after
# it, and a hash of both texts.
_FRAME_NAME = re.compile(r"per question \((?P<before>\d+)\+(?P<after>\d+), \w+\)")


class PassageFrame(NamedTuple):
    """The fixed text before and after the passage, in system messages that hold a passage.

    In "Use this: Oslo is cold. Be brief.", `before` is "Use this: " and `after` is "Be brief."
    """

    before: str
    after: str

    @classmethod
    def from_name(cls, name: str, message: str) -> "PassageFrame | None":
        """Recover a frame from its stored `name` and a message.

        The name gives the two lengths at which to cut the message, and a hash to check the result.
        Return None if `name` is not the name of a frame, or if the message has a different frame.
        """
        lengths = _FRAME_NAME.fullmatch(name)
        if not lengths:
            return None
        passage_start = int(lengths["before"])
        passage_end = len(message) - int(lengths["after"])
        frame = cls(message[:passage_start], message[passage_end:])
        has_passage = passage_start < passage_end
        return frame if has_passage and frame.name == name else None

    @property
    def name(self) -> str:
        """The text that a run's settings store instead of the system message.

        It gives only the frame's lengths and hash. The frame's text may include words that all
        passages share, and passages must stay out of the manifest.
        """
        return f"per question ({len(self.before)}+{len(self.after)}, {digest(self)[:6]})"

    def shared_with(self, message: str) -> "PassageFrame":
        """Shorten the frame to the beginning and the ending that it shares with `message`.

        To find the frame of many messages, start with the whole first message as both `before` and
        `after`, and call this method with each further message.
        """
        prefix_length = common_prefix_length(self.before, message)
        # The common ending of two texts is the common beginning of the reversed texts.
        suffix_length = common_prefix_length(self.after[::-1], message[::-1])
        suffix_start = len(self.after) - suffix_length
        return PassageFrame(self.before[:prefix_length], self.after[suffix_start:])

    def in_whole_sentences(self) -> "PassageFrame":
        """Return the frame cut back to sentence boundaries.

        If all passages happen to begin with "The", the shared text is "Passage: The". The frame
        should be only "Passage: ". So `before` is cut after its last boundary. Likewise, `after`
        loses everything up to and including its first boundary, so that "ed. Be brief." becomes
        "Be brief." A text without any boundary becomes "".
        """
        boundary_ends = [boundary.end() for boundary in _BOUNDARY.finditer(self.before)]
        first_boundary = _BOUNDARY.search(self.after)
        return PassageFrame(
            before=self.before[: max(boundary_ends, default=0)],
            after=self.after[first_boundary.end() :] if first_boundary else "",
        )


class SystemMessageUse(NamedTuple):
    """Whether one run's system messages are its instruction, or belong to the questions."""

    is_per_question: bool = False
    """True if the messages belong to the questions, and False if they are the run's instruction."""
    frame: PassageFrame | None = None
    """The fixed text around the passage in each message.

    It is None if the messages are the run's instruction. It is also None if the task's items
    already contain the passages, so that no frame is needed to find them.
    """


def instruction_around(item: Item, message: str) -> str | None:
    """Remove the item's own text from a system message, and return the remaining instruction.

    - If the message is one of the item's earlier messages, no instruction remains: return "".
    - If the message contains the item's passage, put in a placeholder: "Use this: {context}".
    - Otherwise return None, since the item does not show whether the message is an instruction.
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
    # `answer.request` is None if the imported files hold only the completions.
    if not answer.request or answer.request.system is None:
        return answer
    message = answer.request.system
    item = answer.item

    if not use.is_per_question:  # The message is an instruction, so it stays in the settings.
        if not has_task:
            # Take the instruction out of the item, so that two runs with different instructions
            # still have equal items.
            messages = list(item.messages)
            system_index = [turn["content"] for turn in messages].index(message)
            del messages[system_index]
            item = conversation_item(item.id, messages)
        return replace(answer, item=item)

    # The message belongs to the question. If the task's item has no passage, take the passage from
    # the message. Without a task, the item already contains the whole message.
    if use.frame and has_task and not item.context:
        passage = message.removeprefix(use.frame.before).removesuffix(use.frame.after)
        item = replace(item, context=passage)
    # The message differs between questions, so it is removed from this request's settings. The
    # run's own settings come from `batches.py`, which puts the name of any frame in its place.
    settings = answer.request.known_values()  # The settings that the saved request specifies.
    del settings[SYSTEM_KEY]
    return replace(answer, item=item, request=RequestSettings.from_json(settings))
