"""Split saved answers into runs by the settings of their requests.

Answers that were asked for at two temperatures, or under two instructions, are two runs, even if
they lie in one file. But a system message or a further field, such as `tools`, can also change with
every question, and is then no setting. Only the way in which its values are spread over the
questions tells the two cases apart, so all requests are counted before any is assigned.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.sources.files.saved import SavedAnswers, SpooledAnswer
from lm_eval_uspace.sources.files.system_messages import (
    SYSTEM_KEY,
    Frame,
    SystemMessageUse,
    instruction_around,
)
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES, RequestSettings
from lm_eval_uspace.utils.files import Json, digest

MANY_QUESTIONS = 20
"""If every value is sent with at least this many questions, up to this many can be settings."""
_FIELDS_KEY = "further fields"
_QUESTION_KEYS = ("wording", "earlier turns")
"""The keys of a request's stored settings that follow from its question, and so name no run."""


def split_by_request(
    groups: Sequence[SavedAnswers], stored_systems: Sequence[str]
) -> list[SavedAnswers]:
    """Split each group so that its answers share their settings, and set its `request` to those.

    Args:
        groups: The answers of all files, each group from one file.
        stored_systems: The `system` setting of each imported run that exists already.
    """
    sorter = _RequestSorter(groups, stored_systems)
    split_groups: dict[tuple[int, str], SavedAnswers] = {}

    def group_for(index: int, spooled: SpooledAnswer) -> SavedAnswers:
        """Return the part of `groups[index]` that one of its answers belongs to."""
        group = groups[index]
        request, system_use = None, SystemMessageUse()
        if spooled.has_request:
            request, system_use = sorter.run_settings(_read_request(group, spooled))
        key = (index, digest([request.to_json() if request else None, system_use]))
        if key not in split_groups:
            split_groups[key] = replace(
                group, answers=[], failed=[], request=request, system_use=system_use
            )
        return split_groups[key]

    for index, group in enumerate(groups):
        for spooled in group.answers:
            group_for(index, spooled).answers.append(spooled)
        for spooled in group.failed:
            group_for(index, spooled).failed.append(spooled)
    return list(split_groups.values())


class _Request(NamedTuple):
    """A saved request's settings, with its item and the file that has its answer."""

    file: Path | None
    item_id: str
    settings: RequestSettings
    instruction: str | None
    """The result of `instruction_around` for its system message, if it has that and a task."""

    @property
    def unexplained_system(self) -> str | None:
        """The system message, unless the task's item shows which part of it is the question's."""
        return self.settings.system if self.instruction is None else None


def _read_request(group: SavedAnswers, spooled: SpooledAnswer) -> _Request:
    answer = spooled.stored.read()
    assert answer.request
    instruction = None
    if group.task.items and answer.request.system is not None:
        instruction = instruction_around(answer.item, answer.request.system)
    return _Request(group.file, spooled.item_id, answer.request, instruction)


def _requests(groups: Sequence[SavedAnswers]) -> Iterator[_Request]:
    """Read each request that the groups have from the spool."""
    for group in groups:
        for spooled in group.answers + group.failed:
            if spooled.has_request:
                yield _read_request(group, spooled)


class _Spread:
    """Counts which items were sent with each value of one field."""

    def __init__(self) -> None:
        self._ids_by_value: dict[str, set[str]] = defaultdict(set)

    def add(self, value: object, item_id: str) -> None:
        """Count that an item was sent with a value. Only the value's hash is kept."""
        self._ids_by_value[digest(value)].add(item_id)

    @property
    def counts(self) -> list[int]:
        """The number of items for each value."""
        return [len(ids) for ids in self._ids_by_value.values()]

    def settings(self) -> set[str]:
        """Return the hashes of the values that are settings, and not part of single questions."""
        counts = self.counts
        n_items = len(set().union(*self._ids_by_value.values()))
        has_item_with_several = sum(counts) > n_items
        fewest_items = min(counts, default=0)

        are_few = len(counts) <= MAX_REQUEST_VALUES and (fewest_items > 1 or has_item_with_several)
        are_widely_shared = len(counts) <= MANY_QUESTIONS <= fewest_items
        if are_few or are_widely_shared:
            return set(self._ids_by_value)
        if has_item_with_several:  # The same questions were asked in several ways.
            return {value for value, ids in self._ids_by_value.items() if len(ids) > n_items / 2}
        return set()


class _RequestSorter:
    """Works out from all of a command's requests which run each of them belongs to.

    The arguments are those of `split_by_request`.
    """

    def __init__(self, groups: Sequence[SavedAnswers], stored_systems: Sequence[str]) -> None:
        # The spreads of the system messages by file. None stands for all files together.
        system_spreads: dict[Path | None, _Spread] = defaultdict(_Spread)
        field_spreads: dict[str, _Spread] = defaultdict(_Spread)
        last_system = None
        for request in _requests(groups):
            if request.unexplained_system is not None:
                last_system = request.unexplained_system
                system_spreads[request.file].add(last_system, request.item_id)
                system_spreads[None].add(last_system, request.item_id)
            for name, value in (request.settings.further_fields or {}).items():
                field_spreads[name].add(value, request.item_id)

        # A further field varies freely if it has many values, of which none is a setting.
        self._varying_fields = {
            name
            for name, spread in field_spreads.items()
            if len(spread.counts) > MAX_REQUEST_VALUES and not spread.settings()
        }
        # The hashes of the system messages that are a run's instruction.
        self._instructions = {digest(system) for system in stored_systems}
        # The frames of the other system messages, by file and for None as above.
        self._frames: dict[Path | None, Frame] = {}

        counts = system_spreads[None].counts
        if last_system is not None and len(counts) == 1:
            self._sort_only_message(last_system, counts[0], stored_systems)
        elif counts:
            for spread in system_spreads.values():
                self._instructions |= spread.settings()
            self._find_frames(groups)

    def _sort_only_message(self, message: str, n_items: int, stored_systems: Sequence[str]) -> None:
        """Decide on a command's only system message, which has no others to be compared with.

        It is an instruction, unless a few failed requests of a run with passages were sent again.
        """
        for name in stored_systems:
            frame = Frame.from_name(name, message)
            if not frame:
                continue
            # An empty frame fits any message, so it is weaker evidence.
            most_items = MAX_REQUEST_VALUES if frame.before or frame.after else 1
            if n_items <= most_items:
                self._frames[None] = frame
                return
        self._instructions.add(digest(message))

    def _find_frames(self, groups: Sequence[SavedAnswers]) -> None:
        """Find the text that the system messages with passages share, in each file and in all."""
        shared_texts: dict[Path | None, Frame] = {}
        files_with_several: set[Path | None] = {None}
        for request in _requests(groups):
            message = request.unexplained_system
            if message is None or digest(message) in self._instructions:
                continue
            whole_message = Frame(before=message, after=message)
            for file in (request.file, None):
                shared_texts[file] = shared_texts.get(file, whole_message).shared_with(message)
                if shared_texts[file] != whole_message:
                    files_with_several.add(file)
        for file in files_with_several & shared_texts.keys():
            self._frames[file] = shared_texts[file].in_whole_sentences()

    def run_settings(self, request: _Request) -> tuple[RequestSettings, SystemMessageUse]:
        """Return the settings of a request's run, and what its system message is part of."""
        values = shared_values(request.settings.known_values())
        if _FIELDS_KEY in values:
            fields = values[_FIELDS_KEY].items()
            values[_FIELDS_KEY] = {
                name: value for name, value in fields if name not in self._varying_fields
            }

        system = request.settings.system
        use = SystemMessageUse()
        if request.instruction is not None:
            values[SYSTEM_KEY] = request.instruction or None
            use = SystemMessageUse(is_per_question=True)
        elif system is not None and digest(system) not in self._instructions:
            frame = self._frames.get(request.file) or self._frames[None]
            values[SYSTEM_KEY] = frame.name
            use = SystemMessageUse(is_per_question=True, frame=frame)
        return RequestSettings.from_json(values), use


def shared_values(values: Json) -> Json:
    """Return those of a request's stored settings that all requests of a run have in common."""
    shared = {key: value for key, value in values.items() if key not in _QUESTION_KEYS}
    for key, value in shared.items():
        if isinstance(value, int):  # A temperature of 1 and one of 1.0 would hash differently.
            shared[key] = float(value)
    return shared
