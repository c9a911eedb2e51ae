"""Support for `Model.ask(..., response_format=...)`, which has a server answer in JSON.

A format changes the answers and their scores, so a gate must be able to see it. A run sets one
through the model argument `extra_body`, and a reply of `ask` records it in that same place.
"""

from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# The format that every model gives anyway, so asking for it adds nothing to a request.
_PLAIN_TEXT = {"type": "text"}


def response_format_fields(source: Source, response_format: object) -> Json:
    """Check a `response_format`, and return the fields that it adds to a request, if any."""
    if response_format is None:
        return {}
    if not isinstance(response_format, dict) or "type" not in response_format:
        raise UspaceError(
            f"response_format={response_format!r:.80} is not valid: give a dict as the server "
            'takes it, such as {"type": "json_object"} or {"type": "json_schema", "json_schema": '
            '{"name": "answer", "schema": SCHEMA}}.'
        )
    is_plain_text = response_format == _PLAIN_TEXT
    # `engine` holds the source's options. Only a server's are `ServerSettings`.
    engine = source.engine
    if not isinstance(engine, ServerSettings):
        if is_plain_text:
            return {}
        raise UspaceError(
            "Only a server can enforce response_format. Serve the model and load it with "
            "base_url=, or ask for the format in the prompt."
        )
    if "response_format" in engine.extra_body:
        raise UspaceError(
            "extra_body sets response_format for every request. Drop it there, or in this call."
        )
    return {} if is_plain_text else {"response_format": response_format}


def settings_with_fields(settings: RunSettings, fields: Json) -> RunSettings:
    """Return the settings that a server's run would have with these fields in `extra_body`."""
    engine = settings.engine
    if not fields or not isinstance(engine, ServerSettings):
        return settings
    return settings.with_changes(engine=engine.with_changes(extra_body=engine.extra_body | fields))
