"""Split saved answers into runs by the settings of their requests.

Answers that were requested at two temperatures, or under two instructions, belong to two runs, even
if they are in one file. But a system message can also be part of the question, as in "Use this
passage: <passage> Be brief." A *further field* is a request field that we do not know, such as
`tools`. It too can be either a setting or a part of the question.

A setting has a few values that many questions share, while a part of the question has about as many
values as there are questions. So we count the values in all requests before we assign any request
to a run. The exact rules are in `_ValueUsage.setting_hashes`.

The *frame* of a system message with a passage is its fixed text before and after the passage, such
as "Use this passage: " and "Be brief." Requests with the same frame belong to one run.

The saved answers and their requests are kept in a temporary file, the *spool*. A `SpooledAnswer`
refers to one answer in that file.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Final, NamedTuple

from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.sources.files.system_messages import (
    SYSTEM_KEY,
    PassageFrame,
    SystemMessageUse,
    instruction_around,
)
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES, RequestSettings
from lm_eval_uspace.utils.files import Json, digest

_MIN_ITEMS_TO_BE_WIDELY_SHARED = 20
"""A value is *widely shared* if at least this many items were sent with it. Passages rarely are."""

_MAX_WIDELY_SHARED_VALUES = 20
"""If a field has more distinct values than this, even widely shared values may be passages.

Few people compare so many instructions.
"""

_MAX_RETRIED_ITEMS = 4
"""The most items for which one shared system message is taken for a retry of an earlier run.

A user may resend a few failed requests that all have the same passage. Their system message then
looks like a new instruction, although the answers belong to the earlier run.
"""

_ALL_FILES: Final = None
"""In a dict with an entry for each file, the key of the entry for all files together."""
_FIELDS_KEY = "further fields"
"""The key under which a request's stored settings hold its further fields."""
_QUESTION_KEYS = ("wording", "earlier turns")
"""The keys of a request's stored settings that describe its question, and not its run.

They hold the prompt template, and whether earlier turns of a conversation preceded the question.
"""


def split_by_request(
    groups: Sequence[SavedAnswers], stored_systems: Sequence[str]
) -> list[SavedAnswers]:
    """Split each group into parts whose answers were requested with the same settings.

    Each part has those settings as its `request`, or None if its requests were not saved.

    Args:
        groups: The answers that were read from the files.
        stored_systems: The `system` setting of each imported run that exists already. It is the
            run's instruction, or the name of its frame if its system messages held passages.
    """
    sorter = _RequestSorter(groups, stored_systems)
    split_groups: dict[tuple[int, str], SavedAnswers] = {}

    def group_for(index: int, spooled: SpooledAnswer) -> SavedAnswers:
        """Return the part of `groups[index]` that an answer belongs to. Create it if it is new."""
        group = groups[index]
        if spooled.has_request:
            request, system_message_use = sorter.run_settings(_read_request(group, spooled))
        else:
            request, system_message_use = None, SystemMessageUse(is_per_question=False)
        key = (index, digest([request.to_json() if request else None, system_message_use]))
        if key not in split_groups:
            split_groups[key] = replace(
                group, answers=[], failed=[], request=request, system_message_use=system_message_use
            )
        return split_groups[key]

    for index, group in enumerate(groups):
        for spooled in group.answers:
            group_for(index, spooled).answers.append(spooled)
        for spooled in group.failed:  # The requests that have no answer in the files.
            group_for(index, spooled).failed.append(spooled)
    return list(split_groups.values())


class _Request(NamedTuple):
    """A saved request's settings, with its item and the file that has its answer."""

    file: Path | None
    """The group's `file`. Every group that has requests has a file, so this is never None."""
    item_id: str
    settings: RequestSettings
    instruction: str | None
    """What remains of the system message once the text of the task's item is taken out.

    - "Use this: {context}", for example, if the message contains the item's passage.
    - "" if the item is a conversation that already includes this system message.
    - None if there is no system message, or if no text of an item was found in it.
    """

    @property
    def system_to_classify(self) -> str | None:
        """The system message, if we must still decide whether it is an instruction.

        None if there is no system message, or if `instruction` was already extracted from it.
        """
        return self.settings.system if self.instruction is None else None


def _read_request(group: SavedAnswers, spooled: SpooledAnswer) -> _Request:
    """Read one answer's request from the spool, and compare its system message with the item."""
    answer = spooled.stored.read()
    assert answer.request
    instruction = None
    # `task.items` is empty unless the answers are to one of our tasks. Only such a task can tell
    # us which passage to look for.
    if group.task.items and answer.request.system is not None:
        instruction = instruction_around(answer.item, answer.request.system)
    return _Request(group.file, spooled.item_id, answer.request, instruction)


def _requests(groups: Sequence[SavedAnswers]) -> Iterator[_Request]:
    """Read each request that the groups have from the spool."""
    for group in groups:
        for spooled in group.answers + group.failed:
            if spooled.has_request:
                yield _read_request(group, spooled)


class _ValueUsage:
    """Counts which items were sent with each value of one field."""

    def __init__(self) -> None:
        self._ids_by_hash: dict[str, set[str]] = defaultdict(set)

    def add(self, value: object, item_id: str) -> None:
        """Count that an item was sent with a value. Only the value's hash is kept."""
        self._ids_by_hash[digest(value)].add(item_id)

    @property
    def counts(self) -> list[int]:
        """The number of items for each value."""
        return [len(ids) for ids in self._ids_by_hash.values()]

    def setting_hashes(self) -> set[str]:
        """Return the hashes of the values that look like settings, and not like passages."""
        counts = self.counts
        all_ids: set[str] = set()
        for ids in self._ids_by_hash.values():
            all_ids |= ids
        n_items = len(all_ids)
        n_values = len(counts)
        items_of_rarest_value = min(counts, default=0)
        # An item that was sent with two values is in two of the counts.
        has_item_with_two_values = sum(counts) > n_items

        # A few values may be settings, such as two instructions that are being compared. But three
        # questions with a passage each also have few values. So we also require that every value
        # was sent with several items, or that one item was asked again with another value.
        looks_like_comparison = items_of_rarest_value > 1 or has_item_with_two_values
        if n_values <= MAX_REQUEST_VALUES and looks_like_comparison:
            return set(self._ids_by_hash)

        # Up to `_MAX_WIDELY_SHARED_VALUES` values are settings if each was sent with many items,
        # such as ten instructions that were each tried on a hundred questions.
        are_widely_shared = items_of_rarest_value >= _MIN_ITEMS_TO_BE_WIDELY_SHARED
        if are_widely_shared and n_values <= _MAX_WIDELY_SHARED_VALUES:
            return set(self._ids_by_hash)

        if has_item_with_two_values:
            # The items may have been asked once with their passages and once under a plain
            # instruction. A value that most of the items were sent with is such an instruction.
            return {
                value_hash
                for value_hash, ids in self._ids_by_hash.items()
                if len(ids) > n_items / 2
            }
        return set()


class _RequestSorter:
    """Works out from all of a command's requests which run each of them belongs to.

    The arguments are those of `split_by_request`.
    """

    def __init__(self, groups: Sequence[SavedAnswers], stored_systems: Sequence[str]) -> None:
        # Which items were sent with each system message, by file.
        system_usage: dict[Path | None, _ValueUsage] = defaultdict(_ValueUsage)
        field_usage: dict[str, _ValueUsage] = defaultdict(_ValueUsage)
        # `system_usage` keeps only hashes. If all messages are equal, we need their text as well.
        last_message = None
        for request in _requests(groups):
            if request.system_to_classify is not None:
                last_message = request.system_to_classify
                system_usage[request.file].add(last_message, request.item_id)
                system_usage[_ALL_FILES].add(last_message, request.item_id)
            for name, value in (request.settings.further_fields or {}).items():
                field_usage[name].add(value, request.item_id)

        # The further fields that are part of the questions. Every other further field is a setting,
        # and each of its values gets its own run.
        self._per_question_fields: set[str] = set()
        for name, usage in field_usage.items():
            # A field with few values is always a setting, even if no two items share a value.
            has_few_values = len(usage.counts) <= MAX_REQUEST_VALUES
            is_setting = has_few_values or bool(usage.setting_hashes())
            if not is_setting:
                self._per_question_fields.add(name)
        # The hashes of the system messages that are a run's instruction. `stored_systems` may also
        # hold the names of frames, which do no harm here because no real message equals one.
        self._instructions = {digest(system) for system in stored_systems}
        # The frame of the messages that hold passages, by file.
        self._frames: dict[Path | None, PassageFrame] = {}

        item_counts = system_usage[_ALL_FILES].counts  # One count for each distinct message.
        if last_message is not None and len(item_counts) == 1:
            self._classify_single_message(last_message, item_counts[0], stored_systems)
        elif item_counts:
            # A message is an instruction if it looks like one in any one file, or in all together.
            for usage in system_usage.values():
                self._instructions |= usage.setting_hashes()
            self._find_frames(groups, stored_systems)

    def _classify_single_message(
        self, message: str, n_items: int, stored_systems: Sequence[str]
    ) -> None:
        """Decide whether the only unclassified system message is an instruction or has a passage.

        The message has a passage if it looks like a retry: it matches an earlier run's frame, and
        `n_items`, the number of items that were sent with it, is small. That frame is then saved in
        `_frames`. Otherwise the message is added to `_instructions`.
        """
        for stored_system in stored_systems:
            # A run with passages stores only its frame's name, which has the lengths and a hash of
            # the frame's two texts. `from_name` cuts the message at those lengths, and returns None
            # unless the hash matches.
            frame = PassageFrame.from_name(stored_system, message)
            if not frame:
                continue
            # A frame without any text fits every message, so it is accepted only for a single item.
            max_items = _MAX_RETRIED_ITEMS if frame.before or frame.after else 1
            if n_items <= max_items:
                self._frames[_ALL_FILES] = frame
                return
        self._instructions.add(digest(message))

    def _find_frames(self, groups: Sequence[SavedAnswers], stored_systems: Sequence[str]) -> None:
        """Find the frame of the system messages with passages, per file and over all files.

        The frame is the beginning and the end that those messages have in common. A file whose
        messages are all equal does not show where the passage lies, and gets no frame of its own.
        """
        # By file, the beginning and the end that all messages so far have in common.
        shared_text: dict[Path | None, PassageFrame] = {}
        files_with_varying_text: set[Path | None] = set()
        item_ids = set()
        for request in _requests(groups):
            message = request.system_to_classify
            if message is None or digest(message) in self._instructions:
                continue
            item_ids.add(request.item_id)
            for file in (request.file, _ALL_FILES):
                if file not in shared_text:  # This is the file's first message.
                    shared_text[file] = PassageFrame(before=message, after=message)
                    continue
                shared = shared_text[file].shared_with(message)
                shared_text[file] = shared
                is_whole_message_shared = shared.before == message and shared.after == message
                if not is_whole_message_shared:
                    files_with_varying_text.add(file)

        for file in files_with_varying_text:
            # Passages may all begin alike by chance, so "Passage: The" is cut to "Passage: ".
            self._frames[file] = shared_text[file].in_whole_sentences()
        if shared_text and not files_with_varying_text:
            # Besides the instructions there is only one message, so it shows no frame.
            only_message = shared_text[_ALL_FILES].before
            self._classify_single_message(only_message, len(item_ids), stored_systems)

    def run_settings(self, request: _Request) -> tuple[RequestSettings, SystemMessageUse]:
        """Return the settings of a request's run, and how its system message is used.

        That message is either the run's instruction, or belongs to the question.
        """
        # `known_values` is a dict of the settings that the saved request shows.
        values = without_question_settings(request.settings.known_values())
        if _FIELDS_KEY in values:
            fields = values[_FIELDS_KEY].items()
            values[_FIELDS_KEY] = {
                name: value for name, value in fields if name not in self._per_question_fields
            }

        system = request.settings.system
        use = SystemMessageUse(is_per_question=False)
        if request.instruction is not None:
            # The item's text was found in the message. The rest, if any, is the run's instruction.
            values[SYSTEM_KEY] = request.instruction or None
            use = SystemMessageUse(is_per_question=True)
        elif system is not None and digest(system) not in self._instructions:
            # The message has a passage, so the run is identified by the frame around it.
            frame = self._frames.get(request.file) or self._frames[_ALL_FILES]
            values[SYSTEM_KEY] = frame.name
            use = SystemMessageUse(is_per_question=True, frame=frame)
        return RequestSettings.from_json(values), use


def without_question_settings(values: Json) -> Json:
    """Return a request's stored settings without those that describe its question.

    Integers become floats, so that a temperature of 1 and one of 1.0 give the same hash.
    """
    run_values = {key: value for key, value in values.items() if key not in _QUESTION_KEYS}
    for key, value in run_values.items():
        if isinstance(value, int):  # The only Boolean setting, "earlier turns", was dropped above.
            run_values[key] = float(value)
    return run_values
