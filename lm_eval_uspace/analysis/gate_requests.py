"""Convert the settings of chat requests to a common form, so that a gate can compare them.

That form is `RequestValues`, a dict that lists the distinct values of each setting of a chat
request, such as `{"generation.temperature": [0.7]}`. A setting that is left out is unknown. The
values have three origins: the settings and items of a run that we generated, the saved requests of
an imported run, and the *live* request that a service hands to the gate.

The *labelled* requests are those of the answers that the gate was made from. *Further fields* are
a request's fields that have no setting of their own, such as `response_format`.

A system message can hold each question's own passage, as in "Use this: <passage> Be brief." It is
then described by its *frame*, the fixed text before and after the passage. The list of values then
holds the frame's *name* instead of the messages. The name gives the lengths of the two fixed texts
and their hash, as in "per question (10+10, 1a2b3c)".
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lm_eval_uspace.data.item import SYSTEM_ROLES, Item
from lm_eval_uspace.data.prompts import chat_messages
from lm_eval_uspace.sources.chat.traits import merged_fields
from lm_eval_uspace.sources.files.request_bodies import request_in
from lm_eval_uspace.sources.files.system_messages import PassageFrame
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.request_settings import (
    MAX_REQUEST_VALUES,
    ChatBody,
    RequestSettings,
    RequestValues,
    distinct_values,
)
from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# Keys of `RequestValues`. Under `HISTORY`, True means that a request had earlier turns.
SYSTEM = RequestSettings.key("system")
HISTORY = RequestSettings.key("has_history")
_TEMPERATURE = RequestSettings.key("temperature")
_TOP_P = RequestSettings.key("top_p")
_FURTHER_FIELDS = RequestSettings.key("further_fields")


def run_values(settings: RunSettings, saved: RequestValues) -> dict[str, list]:
    """Return the settings of a run's requests. A local run is described as if it had sent requests.

    Args:
        settings: The run's settings.
        saved: The values that were recorded from the run's requests. They override `settings`.
    """
    generation = settings.generation
    # `generation` does not describe the requests of an imported run, since we did not send those.
    # A run that only ranks options has no `generation` at all.
    if settings.imported_from or not generation:
        return _imported_system(settings) | dict(saved)

    # `top_k=0` disables top-k sampling, so it is treated as if the field had not been sent.
    fields = (generation.request_fields or {}) | {"top_k": generation.top_k or None}
    if isinstance(settings.engine, ServerSettings):
        template_args = {"chat_template_kwargs": settings.engine.chat_template_args or None}
        extra_body = settings.engine.extra_body
        fields = merged_fields(fields, template_args, extra_body)
        for name, value in extra_body.items():
            if value is None:  # None in `extra_body` removes the field from the request.
                fields.pop(name, None)
    request = RequestSettings(
        system=settings.system,
        has_history=False,  # Earlier turns belong to an item, so `answer_values` adds them.
        temperature=generation.temperature,
        top_p=generation.top_p,
        further_fields=ChatBody(**fields).further_fields,
    )
    return distinct_values([request]) | dict(saved)


def answer_values(origin: AnswerOrigin, item: Item | None) -> dict[str, list]:
    """Return one answer's request values: its run's, updated with its item's earlier messages."""
    values = run_values(origin.settings, origin.requests) if origin.settings else {}
    if origin.has_history or (item and item.has_earlier_turns):
        values[HISTORY] = [True]
    item_system = _system_text(item.history) if item else None
    if item and item_system is not None:
        instruction = _run_instruction(values.get(SYSTEM, [None]), item_system)
        # This puts the instruction before the item's own system message, unless they are equal.
        sent_messages = chat_messages(instruction, item.messages)
        values[SYSTEM] = [_system_text(sent_messages)]
    return values


def _run_instruction(run_systems: list[str | None], item_system: str) -> str | None:
    """Return the system instruction that a run gives to all its items, or None if it has none.

    Args:
        run_systems: The run's values under `SYSTEM`. They are its instruction (or None), its
            items' own system messages, or the name of the frame that those messages share.
        item_system: The system message that one of the run's items has of its own.
    """
    if len(run_systems) > 1:
        return None  # A run has at most one instruction, so these are its items' own messages.
    (run_system,) = run_systems
    if _fits_frame(item_system, frame_name=run_system):
        return None  # The value is a frame's name, and not a text that was sent.
    return run_system


def labelled_values(origin: AnswerOrigin, items: Sequence[Item]) -> dict[str, list]:
    """Return what a new gate stores about its answers' requests, beyond their run's settings."""
    values = dict(origin.requests)  # Every value that occurs in an imported run's requests.
    constant_fields = _constant_fields(origin.settings)
    if constant_fields is not None:
        # This drops the further fields that vary between requests, such as an id.
        values[_FURTHER_FIELDS] = [constant_fields]
    # Only an item that is a conversation has `messages`, and can add turns or a system message.
    if not any(item.messages for item in items):
        return values
    answers = [answer_values(origin, item) for item in items]
    values[HISTORY] = _distinct(answer.get(HISTORY, [False]) for answer in answers)
    systems = _distinct(answer.get(SYSTEM, [None]) for answer in answers)
    if len(systems) > MAX_REQUEST_VALUES:
        # With this many different messages, we assume that each holds a passage.
        frame_name = _common_frame([system for system in systems if system is not None]).name
        # None means that some request had no system message, which the frame does not cover.
        systems = [None, frame_name] if None in systems else [frame_name]
    values[SYSTEM] = systems
    return values


def _common_frame(messages: Sequence[str]) -> PassageFrame:
    """Return the whole sentences with which all of these system messages begin and end."""
    frame = PassageFrame(before=messages[0], after=messages[0])
    for message in messages:
        frame = frame.shared_with(message)  # Shrinks both texts to what this message has too.
    return frame.in_whole_sentences()


def _constant_fields(settings: RunSettings | None) -> Json | None:
    """Return the further fields that are equal in all of an imported run's requests.

    The result is None if the run was not imported, or if its further fields are unknown.
    """
    shared_by_imported_requests = settings.request if settings else None
    return shared_by_imported_requests.further_fields if shared_by_imported_requests else None


def varying_fields(run: RunFolder) -> list[str]:
    """Return the further fields that changed from one saved request to the next, such as an id."""
    constant_fields = _constant_fields(run.settings)
    if constant_fields is None:
        return []
    saved_values: RequestValues = run.manifest.get("requests", {})
    all_names: set[str] = set()
    for fields in saved_values.get(_FURTHER_FIELDS, ()):
        all_names.update(fields)
    return sorted(all_names - constant_fields.keys())


def with_frame_names(values: RequestValues, labelled: RequestValues) -> dict[str, list]:
    """Return `values`, with each system message that fits a frame replaced by that frame's name.

    The frames are those in `labelled`. Such a message then compares as equal to the labelled ones.
    """
    framed = dict(values)
    if SYSTEM not in framed:
        return framed
    # An entry is a frame's name, a plain message or None. Only a frame's name can replace a text.
    for entry in labelled.get(SYSTEM, ()):
        framed[SYSTEM] = [entry if _fits_frame(text, entry) else text for text in framed[SYSTEM]]
    return framed


def read_request(request: Any) -> Json:
    """Convert the request that a user gave to a gate into a chat request with string contents.

    The result always has `messages`, even if the request had an `input` or a `prompt` instead.
    """
    parsed = None
    if isinstance(request, Mapping):
        log_record = {"request": dict(request)}  # The form that `request_in` reads.
        # Error messages name the user's keyword argument, as in "request= has several prompts".
        parsed = request_in(log_record, where="request=")
    if not parsed:
        raise UspaceError(
            "request= must be the whole body that was sent, as a dict with `model`, `messages` "
            "and all its other fields."
        )
    return parsed.body


def has_only_text(request: Json) -> bool:
    """Return whether a request, as the user gave it, has no image, sound or file."""
    # OpenAI's Responses API calls the messages `input`, and allows a plain string there too.
    messages = request.get("messages") or request.get("input")
    if not isinstance(messages, list):
        return True
    for message in messages:
        content = message.get("content")
        if isinstance(content, list) and any("text" not in part for part in content):
            return False
    return True


def live_values(body: Json) -> dict[str, list]:
    """Return the settings of a request from `read_request`. All of them are known."""
    # `from_body` treats a body whose only key is `messages` as an excerpt with unknown settings.
    # A live request is always complete, so a dummy key `model` is added to prevent that.
    request = RequestSettings.from_body({"model": None} | body)
    values = distinct_values([request])
    # `from_body` keeps only the first system message, but a gate compares all of them. The last
    # message is left out because it is the question.
    values[SYSTEM] = [_system_text(body["messages"][:-1])]
    return _with_omitted_sampling(values)


def align_with_live(labelled: RequestValues, settings: RunSettings) -> dict[str, list]:
    """Return the labelled requests' values, in the form to compare with `live_values`."""
    values = dict(labelled)
    # A whole request always gives this key a value, even if only {}. The key is absent if a log
    # saved nothing but each request's messages.
    has_whole_requests = _FURTHER_FIELDS in values
    if settings.imported_from and has_whole_requests:
        # If a whole request omits a setting, we know that the server's default was used.
        return _with_omitted_sampling(values)
    # `servers_own` lists the sampling options that the server refuses or ignores, such as "top_p".
    # They are not compared, since no request can change them.
    left_to_server = settings.generation.servers_own if settings.generation else None
    for name in left_to_server or ():
        # Skip an option that has no key of its own in `values`, such as "top_k".
        if name in RequestSettings.model_fields:
            values.pop(RequestSettings.key(name), None)
    return values


def _with_omitted_sampling(values: dict[str, list]) -> dict[str, list]:
    """Fill in the temperature and top-p of complete requests that did not set them.

    An omitted temperature becomes None, since the default differs between servers. An omitted top-p
    becomes 1, which disables it. At temperature 0, top-p has no effect and is not filled in.
    """
    completed: dict[str, list] = {_TEMPERATURE: [None]} | values
    if completed[_TEMPERATURE] != [0]:
        completed.setdefault(_TOP_P, [1])
    return completed


def _imported_system(settings: RunSettings) -> dict[str, list]:
    """Return an imported run's system message, or its frame's name if it has a passage in it."""
    system = settings.request.system if settings.request else None
    if system is None:
        return {}
    # The import replaced each item's passage in the message with "{context}".
    before, placeholder, after = system.partition("{context}")
    return {SYSTEM: [PassageFrame(before, after).name if placeholder else system]}


def _fits_frame(message: str | None, frame_name: str | None) -> bool:
    """Return whether the message starts and ends with the fixed texts of the named frame.

    The result is False if `frame_name` is not a frame's name, but a plain message or None.
    """
    if not message or not frame_name:
        return False
    # Cut the message at the two lengths in the name, and check the pieces against the name's hash.
    matching_frame = PassageFrame.from_name(frame_name, message)
    return matching_frame is not None


def _system_text(messages: Iterable[Json]) -> str | None:
    """Return all system messages as one text, or None if there is none."""
    texts = [message["content"] for message in messages if message.get("role") in SYSTEM_ROLES]
    return "\n\n".join(texts) if texts else None


def _distinct(lists: Iterable[list]) -> list:
    """Return the lists' distinct values, in the order in which they first appear."""
    return list(dict.fromkeys(value for values in lists for value in values))
