"""Describe chat requests in a common form, so that a gate can compare them.

A gate's threshold holds only for answers that were requested like the *labelled* answers, from
which the gate was made. So the gate compares their requests with that of each new answer. The new
answer may come from a run, or with the *live* request that a service has just sent.

The common form is a dict of *request values*. It lists the distinct values of each setting, as in
`{"generation.temperature": [0.7]}`. A setting without a key is unknown, and is not compared. Fields
such as `response_format` or `top_k` have no key of their own. They are kept together in one dict,
as the *further fields*.

A request's *system text* is all of its system messages, joined. It can contain each question's own
passage, as in "Use this: <passage> Be brief." Such texts all differ, so only their *frame* is
compared: the fixed parts before and after the passage. The request values list the frame's *name*,
such as "per question (10+10, 1a2b3c)", which holds the lengths and a hash of those two parts.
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
from lm_eval_uspace.store.settings import GenerationSettings, RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# Keys in a dict of request values.
SYSTEM = RequestSettings.key("system")  # Each value is a system text, a frame's name or None.
HISTORY = RequestSettings.key("has_history")  # Each value says whether there were earlier turns.
_TEMPERATURE = RequestSettings.key("temperature")
_TOP_P = RequestSettings.key("top_p")
_FURTHER_FIELDS = RequestSettings.key("further_fields")


def run_values(settings: RunSettings, saved: RequestValues) -> dict[str, list]:
    """Return a run's request values.

    Args:
        settings: The run's settings.
        saved: The request values that were stored for the run. They override those from `settings`.
    """
    if settings.generation and not settings.imported_from:
        values = distinct_values([_equivalent_request(settings, settings.generation)])
    else:
        # We sent no requests: the run was imported, or it only ranks options by likelihood.
        values = _imported_system_values(settings)
    return values | dict(saved)


def _imported_system_values(settings: RunSettings) -> dict[str, list]:
    """Return the request values for the system message that all imported requests share, or {}."""
    shared_request = settings.request
    if not shared_request or shared_request.system is None:
        return {}
    # If the messages held passages, the import put "{context}" in the passage's place.
    if "{context}" in shared_request.system:
        before, after = shared_request.system.split("{context}", maxsplit=1)
        return {SYSTEM: [PassageFrame(before, after).name]}
    return {SYSTEM: [shared_request.system]}


def _equivalent_request(settings: RunSettings, generation: GenerationSettings) -> RequestSettings:
    """Describe how a run generates as a chat request, even if the run uses local weights."""
    fields = dict(generation.request_fields or {})  # Such as the field that turns thinking on.
    fields["top_k"] = generation.top_k or None  # 0 means that top-k sampling is off.
    if isinstance(settings.engine, ServerSettings):
        fields = _with_server_fields(fields, settings.engine)
    return RequestSettings(
        system=settings.system,
        has_history=False,  # Earlier turns belong to an item, so `answer_values` adds them.
        temperature=generation.temperature,
        top_p=generation.top_p,
        # `ChatBody` drops the fields that are None or turned off, and those like `seed` that do
        # not count as further fields.
        further_fields=ChatBody(**fields).further_fields,
    )


def _with_server_fields(fields: Json, server: ServerSettings) -> Json:
    """Return request fields, overridden by those that the user set for the server."""
    template_field = {"chat_template_kwargs": server.chat_template_args or None}
    merged = merged_fields(fields, template_field, server.extra_body)
    # The user removes a field by setting it to None in `extra_body`. Merging only skips a None.
    removed_names = {name for name, value in server.extra_body.items() if value is None}
    return {name: value for name, value in merged.items() if name not in removed_names}


def answer_values(origin: AnswerOrigin, item: Item | None) -> dict[str, list]:
    """Return the request values of one answer.

    Args:
        origin: What is known about the run or the request that produced the answer.
        item: The question, or None if it is unknown. It can add turns and a system message.
    """
    values = run_values(origin.settings, saved=origin.requests) if origin.settings else {}
    if origin.has_history or (item and item.has_earlier_turns):
        values[HISTORY] = [True]
    if not item:
        return values
    item_system_text = _system_text(item.history)  # `history` is all messages but the last.
    if item_system_text is not None:
        shared_text = _shared_system_text(values.get(SYSTEM, [None]), item_system_text)
        # The model got both texts. `chat_messages` joins them, or keeps one if they are equal.
        sent_messages = chat_messages(shared_text, item.messages)
        values[SYSTEM] = [_system_text(sent_messages)]
    return values


def _shared_system_text(system_values: list[str | None], item_system_text: str) -> str | None:
    """Return the system text that all of a run's requests had, or None if there is no such text.

    Args:
        system_values: The run's request values under `SYSTEM`.
        item_system_text: The system text of one of the run's items, used to recognize a frame.
    """
    if len(system_values) > 1:  # The requests had different texts.
        return None
    (system_value,) = system_values
    if _names_frame_of(system_value, item_system_text):  # Each request had its own passage.
        return None
    return system_value


def labelled_values(origin: AnswerOrigin, items: Sequence[Item]) -> dict[str, list]:
    """Return the request values that a new gate stores next to its run's settings.

    Args:
        origin: The origin of the labelled answers.
        items: The questions of the labelled answers.
    """
    values = dict(origin.requests)
    constant_fields = _constant_fields(origin.settings)
    if constant_fields is not None:
        # This drops the further fields that vary between requests, such as an id.
        values[_FURTHER_FIELDS] = [constant_fields]

    # Only a conversation can add earlier turns or a system message to the run's settings.
    has_conversations = any(item.messages for item in items)
    if has_conversations:
        values_per_answer = [answer_values(origin, item) for item in items]
        values[HISTORY] = _union(answer.get(HISTORY, [False]) for answer in values_per_answer)
        system_values = _union(answer.get(SYSTEM, [None]) for answer in values_per_answer)
        values[SYSTEM] = _as_frame_if_many(system_values)
    return values


def _as_frame_if_many(system_values: list[str | None]) -> list[str | None]:
    """Replace many different system texts by their frame's name, assuming each has a passage."""
    if len(system_values) <= MAX_REQUEST_VALUES:
        return system_values
    frame = _common_frame([text for text in system_values if text is not None])
    some_had_no_system_text = None in system_values
    return [None, frame.name] if some_had_no_system_text else [frame.name]


def _common_frame(texts: Sequence[str]) -> PassageFrame:
    """Return the frame made of the whole sentences with which all the texts begin and end."""
    # Start with the largest possible frame, and shrink it until it fits every text.
    frame = PassageFrame(before=texts[0], after=texts[0])
    for text in texts:
        frame = frame.shared_with(text)
    return frame.in_whole_sentences()


def _constant_fields(settings: RunSettings | None) -> Json | None:
    """Return the further fields that are equal in all of an imported run's requests.

    The result is None if the run was not imported, or if its further fields are unknown.
    """
    shared_request = settings.request if settings else None
    return shared_request.further_fields if shared_request else None


def varying_fields(run: RunFolder) -> list[str]:
    """Return the names of the further fields that differ between an imported run's requests."""
    constant_fields = _constant_fields(run.settings)
    if constant_fields is None:
        return []
    saved_values: RequestValues = run.manifest.get("requests", {})
    all_names = {name for fields in saved_values.get(_FURTHER_FIELDS, ()) for name in fields}
    return sorted(all_names - constant_fields.keys())


def with_frame_names(values: RequestValues, labelled: RequestValues) -> dict[str, list]:
    """Replace each system text that fits a labelled frame by that frame's name.

    Args:
        values: The request values of a new answer. The result is a changed copy of them.
        labelled: The request values of the labelled answers, which may list frames' names.
    """
    result = dict(values)
    if SYSTEM not in result:
        return result
    for labelled_value in labelled.get(SYSTEM, ()):
        result[SYSTEM] = [
            labelled_value if _names_frame_of(labelled_value, text) else text
            for text in result[SYSTEM]
        ]
    return result


def read_request(request: Any) -> Json:
    """Convert a live request, as the user gave it, to the body of a plain chat request.

    The body has `messages`, even if the request had an `input` or a `prompt` instead. The content
    of each message is one string, so images and other attachments are left out.
    """
    parsed = None
    if isinstance(request, Mapping):
        # `request_in` reads a record of a log. Its errors start with `where`, which here names the
        # user's keyword argument: "request= has several prompts".
        parsed = request_in({"request": dict(request)}, where="request=")
    if not parsed:
        raise UspaceError(
            "request= must be the whole body that was sent, as a dict with `model`, `messages` "
            "and all its other fields."
        )
    return parsed.body


def has_only_text(request: Json) -> bool:
    """Return whether a live request, as the user gave it, has no image, sound or file."""
    # OpenAI's Responses API calls the messages `input`.
    messages = request.get("messages") or request.get("input")
    if not isinstance(messages, list):  # The question is a plain `input` or a `prompt`.
        return True
    return all(_is_text_message(message) for message in messages)


def _is_text_message(message: Json) -> bool:
    content = message.get("content")
    if isinstance(content, list):  # A list of parts, such as {"type": "text", "text": "Hi"}.
        return all("text" in part for part in content)
    return True


def live_values(body: Json) -> dict[str, list]:
    """Return the request values of a live request, given its body from `read_request`."""
    # If a body has only `messages`, `from_body` assumes that a log dropped the other fields, and
    # leaves them unknown. A live request is always whole, so we make sure that it has `model` too.
    whole_body = {"model": None} | body
    request = RequestSettings.from_body(whole_body)
    values = distinct_values([request])
    # `from_body` keeps only the first system message, but a gate compares all of them.
    messages_before_question = body["messages"][:-1]
    values[SYSTEM] = [_system_text(messages_before_question)]
    return _with_default_sampling(values)


def align_with_live(labelled: RequestValues, settings: RunSettings) -> dict[str, list]:
    """Adjust the labelled answers' request values, so that they can be compared with live ones.

    Args:
        labelled: The request values of the labelled answers.
        settings: The settings of their run.
    """
    values = dict(labelled)
    # Further fields are unknown if a log saved only each request's messages.
    has_whole_requests = _FURTHER_FIELDS in values
    if settings.imported_from and has_whole_requests:
        # Like a live request, an imported one can leave its sampling to the server's defaults.
        return _with_default_sampling(values)
    if not settings.generation:
        return values

    # A server can refuse or ignore some sampling settings, and then uses its own values for them.
    # What a live request says about these settings makes no difference.
    ignored_setting_names = settings.generation.servers_own or ()  # Such as ["top_k"].
    for name in ignored_setting_names:
        has_own_key = name in RequestSettings.model_fields  # True for "top_p", but not "top_k".
        if has_own_key:
            values.pop(RequestSettings.key(name), None)
        elif has_whole_requests:
            # The setting is among the further fields. A live request may also leave it out.
            without_setting = [
                {key: value for key, value in fields.items() if key != name}
                for fields in values[_FURTHER_FIELDS]
            ]
            values[_FURTHER_FIELDS] = [*values[_FURTHER_FIELDS], *without_setting]
    return values


def _with_default_sampling(values: dict[str, list]) -> dict[str, list]:
    """Fill in a missing temperature and top-p, for requests of which every field is known.

    The temperature becomes None, which stands for the server's default. Top-p becomes 1, which
    keeps every token. If the only temperature is 0, top-p has no effect and is not filled in.
    """
    filled: dict[str, list] = {_TEMPERATURE: [None]} | values
    is_always_greedy = filled[_TEMPERATURE] == [0]
    if not is_always_greedy:
        filled.setdefault(_TOP_P, [1])
    return filled


def _names_frame_of(system_value: str | None, text: str | None) -> bool:
    """Return whether a value under `SYSTEM` is a frame's name, and the text has that frame."""
    if not text or not system_value:
        return False
    frame_in_text = PassageFrame.from_name(system_value, text)
    return frame_in_text is not None


def _system_text(messages: Iterable[Json]) -> str | None:
    """Return all system messages as one text, or None if there is none."""
    texts = [message["content"] for message in messages if message.get("role") in SYSTEM_ROLES]
    return "\n\n".join(texts) if texts else None


def _union(lists: Iterable[list]) -> list:
    """Return the lists' distinct values, in the order in which they first appear."""
    return list(dict.fromkeys(value for values in lists for value in values))
