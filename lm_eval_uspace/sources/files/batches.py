"""Split imported answers into *batches*, whose requests have the same settings.

Answers that were requested with different settings, such as two temperatures, go into different
runs, even if they are in one file. Two parts of a request can be either a setting of the run or a
part of the question:

- The system message. It is either an *instruction*, such as "Be brief.", which is a setting, or it
  holds the question's passage, as in "Use this passage: <passage> Be brief."
- Each *further field*: a request field for which we have no setting of our own, such as `tools`.

A setting has a few values that many items share, while a part of the question has about as many
values as there are items. So the requests are first read to tally these values, and only then
assigned to batches.

A run's `system` setting is the part of the system message that its requests share. It is one of:

- The instruction.
- A template such as "Use this passage: {context} Be brief.", if the task gives each item's passage.
- The *name* of a frame, if the passages are found only by comparing the messages. The *frame* is
  the fixed text before and after the passage. Its name holds the lengths and a hash of those texts.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Final, NamedTuple

from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.sources.files.system_messages import (
    SYSTEM_KEY,
    PassageFrame,
    SystemMessageUse,
    instruction_around,
)
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES, RequestSettings
from lm_eval_uspace.utils.files import Json, digest

# System messages or a further field's values are *widely shared* if they meet both of these limits,
# and then count as settings. For example, ten system messages that were each sent with a hundred
# items are instructions, since passages are rarely shared so widely.
_MAX_WIDELY_SHARED_VALUES = 20
_MIN_ITEMS_PER_WIDELY_SHARED_VALUE = 20

_MAX_RETRIED_ITEMS = 4
"""The most items in a *retry*, in which a user resends a few requests of an earlier run."""

_ALL_FILES: Final = None
"""In a dict that is keyed by a request's file, the extra key for all files together."""

# Keys in the dict form of `RequestSettings`.
_FURTHER_FIELDS_KEY = "further fields"
_QUESTION_KEYS = ("wording", "earlier turns")  # These describe the question, and not the run.


def split_by_request(
    groups: Sequence[SavedAnswers], stored_systems: Sequence[str]
) -> list[SavedAnswers]:
    """Split each group of answers into batches, and return all the batches.

    A batch's `request` holds the settings of its run. The answers whose requests are not in the
    files form a batch whose `request` is None.

    Args:
        groups: The answers as they were read from the files. Each group holds one model's answers
            to one task.
        stored_systems: The `system` setting of each run that an earlier import has made.
    """
    message_tally_by_file, tally_by_field = _tally_values(_read_requests(groups))
    classifier = _SystemMessageClassifier(groups, message_tally_by_file, stored_systems)
    setting_fields = {name for name, tally in tally_by_field.items() if _is_setting_field(tally)}
    batches = []
    for group in groups:
        batches += _split_group(group, classifier, setting_fields)
    return batches


def _split_group(
    group: SavedAnswers, classifier: "_SystemMessageClassifier", setting_fields: Collection[str]
) -> list[SavedAnswers]:
    """Split one group into batches. `setting_fields` are the further fields that are settings."""
    batches: dict[str, SavedAnswers] = {}

    def batch_for(spooled: SpooledAnswer) -> SavedAnswers:
        """Return the batch that an answer belongs to. Create the batch if it is new."""
        if spooled.has_request:
            request = _read_request(group, spooled)
            system, message_use = classifier.classify(request)
            settings = _run_settings(request, system, setting_fields)
        else:
            settings, message_use = None, SystemMessageUse(is_per_question=False)
        # A batch applies one `system_message_use` to all its answers, so that must match as well.
        key = digest([settings.to_json() if settings else None, message_use])
        if key not in batches:
            batches[key] = replace(
                group, answers=[], failed=[], request=settings, system_message_use=message_use
            )
        return batches[key]

    for spooled in group.answers:
        batch_for(spooled).answers.append(spooled)
    for spooled in group.failed:  # Placeholders for the requests that got no completion.
        batch_for(spooled).failed.append(spooled)
    return list(batches.values())


class _Request(NamedTuple):
    """What is needed of one request to find its run."""

    file: Path | None
    """The group's file. It is always set in a group that has requests."""
    item_id: str
    settings: RequestSettings
    message_without_item: str | None
    """The system message without the item's own text, or None if no such text was found in it.

    The item's passage is replaced by a placeholder, as in "Use this: {context}". An item can also
    be a chat that includes this very system message. Nothing then remains, and the value is "".
    """

    @property
    def unclassified_message(self) -> str | None:
        """The system message, if only the tallies can tell whether it holds a passage."""
        if self.message_without_item is not None:
            return None  # The item has shown what the message holds.
        return self.settings.system


def _read_requests(groups: Sequence[SavedAnswers]) -> Iterator[_Request]:
    """Yield all requests of these groups. They are read anew, as they may not fit in memory."""
    for group in groups:
        for spooled in group.answers + group.failed:
            if spooled.has_request:
                yield _read_request(group, spooled)


def _read_request(group: SavedAnswers, spooled: SpooledAnswer) -> _Request:
    """Read a request from the *spool*, the temporary file that holds the imported answers."""
    answer = spooled.stored.read()
    settings = answer.request
    assert settings
    # Only the items of our tasks are loaded, so only they have a known passage to look for.
    is_our_task = bool(group.task.items)
    message_without_item = None
    if is_our_task and settings.system is not None:
        message_without_item = instruction_around(answer.item, settings.system)
    return _Request(group.file, spooled.item_id, settings, message_without_item)


class _Tally:
    """Records which items were sent with each value of a system message or a further field."""

    def __init__(self) -> None:
        self._item_ids_by_hash: dict[str, set[str]] = defaultdict(set)
        self.last_value: Any = None
        """The value that was added last. Of all other values, only the hashes are kept."""

    def add(self, value: object, item_id: str) -> None:
        """Record that an item was sent with a value."""
        self._item_ids_by_hash[digest(value)].add(item_id)
        self.last_value = value

    @property
    def n_values(self) -> int:
        """The number of distinct values."""
        return len(self._item_ids_by_hash)

    @property
    def n_items(self) -> int:
        """The number of distinct items."""
        all_ids: set[str] = set()
        for item_ids in self._item_ids_by_hash.values():
            all_ids |= item_ids
        return len(all_ids)

    def setting_hashes(self) -> set[str]:
        """Return the hashes of the values that look like settings, and not like passages."""
        n_items = self.n_items
        n_items_by_hash = {key: len(ids) for key, ids in self._item_ids_by_hash.items()}
        min_items_per_value = min(n_items_by_hash.values(), default=0)
        # An item that was sent with several values is counted once for each of them.
        an_item_has_several_values = sum(n_items_by_hash.values()) > n_items

        # A passage usually belongs to one item, and an item has only one passage.
        are_unlike_passages = min_items_per_value > 1 or an_item_has_several_values
        are_few = self.n_values <= MAX_REQUEST_VALUES
        are_widely_shared = (
            self.n_values <= _MAX_WIDELY_SHARED_VALUES
            and min_items_per_value >= _MIN_ITEMS_PER_WIDELY_SHARED_VALUE
        )
        if (are_few and are_unlike_passages) or are_widely_shared:
            return set(n_items_by_hash)
        if an_item_has_several_values:
            # There are too many values for all to be settings. The items may have been sent once
            # with their passages, and once with an instruction, which most of them then share.
            return {key for key, count in n_items_by_hash.items() if count > n_items / 2}
        return set()


def _tally_values(
    requests: Iterable[_Request],
) -> tuple[dict[Path | None, _Tally], dict[str, _Tally]]:
    """Tally the unclassified system messages by file, and the further fields by name."""
    message_tally_by_file: dict[Path | None, _Tally] = {_ALL_FILES: _Tally()}
    tally_by_field: dict[str, _Tally] = defaultdict(_Tally)
    for request in requests:
        message = request.unclassified_message
        if message is not None:
            for file in (request.file, _ALL_FILES):
                message_tally_by_file.setdefault(file, _Tally()).add(message, request.item_id)
        for name, value in (request.settings.further_fields or {}).items():
            tally_by_field[name].add(value, request.item_id)
    return message_tally_by_file, tally_by_field


def _is_setting_field(tally: _Tally) -> bool:
    """Return whether a further field is a setting, so that each of its values gets its own run.

    A field is classified as a whole, and by a looser rule than the system messages. It is enough
    that the field has few values, or that any one of its values looks like a setting.
    """
    return tally.n_values <= MAX_REQUEST_VALUES or len(tally.setting_hashes()) > 0


class _CommonText:
    """The beginning and the end that some system messages have in common."""

    def __init__(self, first_message: str) -> None:
        self._first_message = first_message
        # A single message has all of its text in common with itself, from either end.
        self._ends = PassageFrame(before=first_message, after=first_message)
        self.has_varying_text = False
        """Whether any two of the messages differ."""

    def add(self, message: str) -> None:
        """Shorten the common beginning and end to what this message has too."""
        self._ends = self._ends.shared_with(message)
        if message != self._first_message:
            self.has_varying_text = True

    def frame(self) -> PassageFrame:
        """Return the frame, which is the common text cut back to punctuation or a line break.

        The passages may all begin alike by chance, so "Passage: The" is cut to "Passage: ".
        """
        return self._ends.in_whole_sentences()


class _SystemMessageClassifier:
    """Decides which system messages are instructions, and finds the frames of the others."""

    def __init__(
        self,
        groups: Sequence[SavedAnswers],
        tally_by_file: Mapping[Path | None, _Tally],
        stored_systems: Sequence[str],
    ) -> None:
        self._stored_systems = stored_systems
        # An earlier run's instruction remains an instruction. Any names of frames in
        # `stored_systems` do no harm here, because no real message equals one.
        self._instruction_hashes = {digest(system) for system in stored_systems}
        self._frame_by_file: dict[Path | None, PassageFrame] = {}

        all_messages = tally_by_file[_ALL_FILES]
        if all_messages.n_values == 1:
            self._classify_only_message(all_messages)
        elif all_messages.n_values > 1:
            # Each file's tally is checked as well as the overall one, in which one file's passages
            # could hide another file's instruction.
            for tally in tally_by_file.values():
                self._instruction_hashes |= tally.setting_hashes()
            self._classify_remaining_messages(_read_requests(groups))

    def classify(self, request: _Request) -> tuple[str | None, SystemMessageUse]:
        """Return the `system` setting of a request's run, and the use of its system message."""
        message = request.settings.system
        if request.message_without_item is not None:
            template = request.message_without_item or None
            return template, SystemMessageUse(is_per_question=True)
        if message is None or self._is_instruction(message):
            return message, SystemMessageUse(is_per_question=False)
        # The message holds a passage. Files can have different frames, but a file whose messages
        # are all equal does not show where the passage lies, and has no frame of its own.
        frame = self._frame_by_file.get(request.file) or self._frame_by_file[_ALL_FILES]
        return frame.name, SystemMessageUse(is_per_question=True, frame=frame)

    def _is_instruction(self, message: str) -> bool:
        return digest(message) in self._instruction_hashes

    def _classify_remaining_messages(self, requests: Iterable[_Request]) -> None:
        """Classify the messages that were not found to be instructions.

        If they vary, they hold passages, and their frame is recorded for each file and overall.
        """
        remaining = _Tally()
        common_text_by_file: dict[Path | None, _CommonText] = {}
        for request in requests:
            message = request.unclassified_message
            if message is None or self._is_instruction(message):
                continue
            remaining.add(message, request.item_id)
            for file in (request.file, _ALL_FILES):
                if file in common_text_by_file:
                    common_text_by_file[file].add(message)
                else:
                    common_text_by_file[file] = _CommonText(message)

        for file, common_text in common_text_by_file.items():
            if common_text.has_varying_text:
                self._frame_by_file[file] = common_text.frame()
        has_one_message = remaining.n_values > 0 and not self._frame_by_file
        if has_one_message:
            self._classify_only_message(remaining)

    def _classify_only_message(self, tally: _Tally) -> None:
        """Classify the one message in `tally`, which has no other message to be compared with.

        The message is taken as an instruction, unless it fits an earlier run's frame and was sent
        with only a few items. That looks like a retry of questions on one passage, so we reuse the
        frame, and the answers go into that run.
        """
        message = tally.last_value
        for system in self._stored_systems:
            frame = PassageFrame.from_name(system, message)
            if frame is None:  # `system` is an instruction, or a frame that does not fit.
                continue
            # A run's frame is empty if its messages had no fixed text. Any message with text fits
            # an empty frame, so the limit is stricter.
            is_empty_frame = not (frame.before or frame.after)
            max_items = 1 if is_empty_frame else _MAX_RETRIED_ITEMS
            if tally.n_items <= max_items:
                self._frame_by_file[_ALL_FILES] = frame
                return
        self._instruction_hashes.add(digest(message))


def _run_settings(
    request: _Request, system: str | None, setting_fields: Collection[str]
) -> RequestSettings:
    """Return the settings of a request's run, with `system` in place of the system message."""
    # `known_values` omits any setting that the imported file does not record.
    settings = without_question_settings(request.settings.known_values())
    if request.settings.system is not None:
        settings[SYSTEM_KEY] = system
    if _FURTHER_FIELDS_KEY in settings:
        fields = settings[_FURTHER_FIELDS_KEY]
        settings[_FURTHER_FIELDS_KEY] = {
            name: value for name, value in fields.items() if name in setting_fields
        }
    return RequestSettings.from_json(settings)


def without_question_settings(values: Json) -> Json:
    """Reduce the dict form of a `RequestSettings` to the entries that identify a run.

    The entries that describe the question are dropped. An entry that is an integer becomes a float,
    so that the temperatures 1 and 1.0 give the same hash.
    """
    run_values = {}
    for key, value in values.items():
        if key not in _QUESTION_KEYS:
            # Python counts a bool as an int, but none of the remaining entries is a bool.
            run_values[key] = float(value) if isinstance(value, int) else value
    return run_values
