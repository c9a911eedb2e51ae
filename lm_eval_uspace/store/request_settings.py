"""Read the settings of a chat request, such as its temperature, and compare them between requests.

`RequestSettings.from_body` reads an OpenAI-style request, whether it was saved in a file or is
handed to a gate. The requests in a run of imported answers can differ from each other. So the run's
manifest, and any gate made from the run, list the distinct values of each setting, as a
`RequestValues` dict. `request_mismatches` compares two such dicts.

A field's `Setting` annotation (see `schema.py`) says whether the field affects the generated
tokens, only the signals, or nothing. A field without one is taken to affect the tokens.
`Setting(name=...)` is the field's name in error messages.
"""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import ConfigDict, Field, model_validator

from lm_eval_uspace.data.item import SYSTEM_ROLES
from lm_eval_uspace.store.schema import (
    Affects,
    Difference,
    Prominence,
    Setting,
    SettingsModel,
    diff,
)
from lm_eval_uspace.utils.files import Json

NEUTRAL_SAMPLING_VALUES: Json = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,  # llama.cpp's name for it.
    "top_k": -1,
    "min_p": 0.0,
    # This order makes llama.cpp apply the temperature before top-k and top-p, as our sampler does.
    "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
}
"""The values that turn off every sampling option other than temperature and top-p.

We send them explicitly, since a server fills in what a request leaves out, often from the model's
generation_config.json.
"""
MAX_REQUEST_VALUES = 4
"""The most distinct values that a setting of imported requests, such as the temperature, may have.

If a setting has more values, we assume that it varies from request to request, and do not treat it
as a property of the run. The exact limit is arbitrary.
"""

RequestValues = Mapping[str, list]
"""Each setting's distinct values in some requests, as in {"generation.temperature": [0, 0.7]}."""

# A field that changes neither the distribution of the answers nor their signals.
_NoEffect = Annotated[Any, Setting(Affects.NOTHING)]
# A setting that affects the tokens. If two runs differ in a `MAIN` setting, their tags always show
# it. Other settings appear in a tag only if they are needed to tell the runs apart.
_MAIN = Setting(Affects.TOKENS, prominence=Prominence.MAIN)


class ChatBody(SettingsModel):
    """The body of a chat request, with the fields whose meaning we know.

    Any other field, such as `response_format`, `tools` or `top_k`, is assumed to change the answer.
    Pydantic collects such fields in `model_extra`. Checking the values is left to the server.

    Only `RequestSettings` is stored and compared, and it takes just `messages`, `temperature`,
    `top_p` and `further_fields` from this class. The remaining fields are declared to keep them
    out of `further_fields`, and their `Setting` annotations only document them.
    """

    model_config = ConfigDict(extra="allow")

    model: Any = None
    messages: Any = ()
    temperature: Any = None
    top_p: Any = None

    # The budget, under its two names. `is_limit` says that it only decides where an answer is cut.
    max_tokens: Annotated[Any, Setting(Affects.TOKENS, is_limit=True)] = None
    max_completion_tokens: Annotated[Any, Setting(Affects.TOKENS, is_limit=True)] = None

    # Which numbers come back with the answer.
    logprobs: Annotated[Any, Setting(Affects.SIGNALS)] = None
    top_logprobs: Annotated[Any, Setting(Affects.SIGNALS)] = None
    return_token_ids: _NoEffect = None

    # Which samples are drawn from the same distribution, and how they are delivered.
    seed: _NoEffect = None
    n: _NoEffect = None
    stream: _NoEffect = None
    stream_options: _NoEffect = None

    # The provider's bookkeeping.
    user: _NoEffect = None
    metadata: _NoEffect = None
    store: _NoEffect = None
    service_tier: _NoEffect = None
    prompt_cache_key: _NoEffect = None
    safety_identifier: _NoEffect = None

    # Keywords of the `openai` library, which a program may have kept together with the body.
    extra_headers: _NoEffect = None
    extra_query: _NoEffect = None
    timeout: _NoEffect = None

    @model_validator(mode="before")
    @classmethod
    def _merge_extra_body(cls, body: Json) -> Json:
        """Move the fields of `extra_body` into the body, as the `openai` library does."""
        if not isinstance(body.get("extra_body"), dict):
            return body
        fields = {name: value for name, value in body.items() if name != "extra_body"}
        return fields | body["extra_body"]

    @property
    def further_fields(self) -> Json:
        """The fields that are not declared above, without those that are null or turned off."""
        fields = {}
        for name, value in (self.model_extra or {}).items():
            off_value = NEUTRAL_SAMPLING_VALUES.get(name)  # -1 for top_k, None for most others.
            if value not in (None, off_value):
                fields[name] = value
        return fields


class RequestSettings(SettingsModel):
    """The settings of one request.

    A field that was not passed to the constructor is *unknown*. That differs from passing None:
    `system=None` says that the request had no system instruction.

    A field's pydantic alias is the key under which manifests and gates store the field.
    """

    wording: Annotated[
        list[str] | None, Setting(Affects.TOKENS, name="prompt", prominence=Prominence.MAIN)
    ] = None
    """The pair [kind of question, prompt template], such as ["short", "Answer: {question}"]."""
    system: Annotated[str | None, _MAIN, Field(alias="prompt.system")] = None
    """The system instruction."""
    has_history: Annotated[
        bool | None, Setting(Affects.TOKENS, name="earlier turns"), Field(alias="earlier turns")
    ] = None
    """Whether earlier turns of a conversation came before the question."""
    temperature: Annotated[int | float | None, _MAIN, Field(alias="generation.temperature")] = None
    top_p: Annotated[int | float | None, _MAIN, Field(alias="generation.top_p")] = None
    """`from_body` leaves this unknown at temperature 0, where top-p has no effect."""
    further_fields: Annotated[
        Json | None,
        Setting(Affects.TOKENS, name="further fields", is_secret=True, diffs_by_key=True),
        Field(alias="further fields"),
    ] = None
    """All other fields that can change the answer, such as `response_format` and `tools`.

    They may hold credentials, which are hidden when stored (`is_secret`). An error message names
    each key that differs, and not the whole dict (`diffs_by_key`).
    """

    @classmethod
    def from_body(cls, body: Json) -> "RequestSettings":
        """Read the settings of a chat request.

        `wording` stays unknown, since we cannot find the template without knowing the question.

        Args:
            body: The request. Each message's `content` must be a single text.
        """
        request = ChatBody(**body)
        earlier_messages = request.messages[:-1]  # The last one is the question.
        instructions = [
            message["content"]
            for message in earlier_messages
            if message.get("role") in SYSTEM_ROLES
        ]
        known: Json = {
            "system": instructions[0] if instructions else None,  # Later instructions are ignored.
            "has_history": len(earlier_messages) > len(instructions),
        }
        if isinstance(request.temperature, int | float):
            known["temperature"] = request.temperature
        if request.temperature != 0 and isinstance(request.top_p, int | float):
            known["top_p"] = request.top_p
        # If the body has only `messages`, we assume that a log dropped its other fields. They are
        # then unknown, which is not the same as a request that had no further fields.
        if body.keys() != {"messages"}:
            known["further_fields"] = request.further_fields
        return cls(**known)

    @classmethod
    def key(cls, field_name: str) -> str:
        """Return the key under which a field is stored."""
        return cls.model_fields[field_name].alias or field_name

    def known_values(self) -> Json:
        """Return the value of each known field, by its stored key. An explicit None is included."""
        return self.model_dump(by_alias=True, exclude_unset=True)


def distinct_values(
    requests: Iterable[RequestSettings], earlier: RequestValues | None = None
) -> dict[str, list]:
    """Return the requests' distinct values for each setting, added to any `earlier` ones.

    A list holds at most `MAX_REQUEST_VALUES + 1` values. The extra value lets callers see that the
    setting exceeded the limit.
    """
    values_by_key = {key: list(values) for key, values in (earlier or {}).items()}
    for request in requests:
        for key, value in request.known_values().items():
            values = values_by_key.setdefault(key, [])
            if value not in values and len(values) <= MAX_REQUEST_VALUES:
                values.append(value)
    return values_by_key


def request_mismatches(allowed: RequestValues, actual: RequestValues) -> list[Difference]:
    """Return the differences between the `actual` request settings and the `allowed` ones.

    Each actual value that is not allowed is compared with the most similar allowed value. A setting
    is skipped unless both dicts have it.

    `wording` is always skipped, since it depends on the question. For example, math questions that
    are added to a run of short questions bring a new wording, although no setting has changed.
    """
    differences = []
    for key in sorted((allowed.keys() & actual.keys()) - {"wording"}):
        for value in actual[key]:
            if value in allowed[key]:
                continue
            # `diff` compares `RequestSettings` objects, so each value is wrapped in one.
            request = RequestSettings.from_json({key: value})
            candidates = [RequestSettings.from_json({key: other}) for other in allowed[key]]
            diffs = [diff(candidate, request) for candidate in candidates]
            # For a dict such as `further_fields`, `diff` lists each key that differs. The most
            # similar allowed value is the one with the shortest list.
            shortest = min(diffs, key=len)
            differences += shortest
    return differences
