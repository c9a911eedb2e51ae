"""Support for `Model.ask(..., response_format=...)`, which asks a server to answer in JSON.

A response format changes the answers and their scores. So a gate must be able to check that a new
answer has the same format as the run that the gate was calibrated on. A run sets its format in the
model argument `extra_body`, a dict of fields that are added to every request. `ask` records its
format in the same place in each reply's settings, so that the gate can compare the two formats.
"""

from lm_eval_uspace.sources.source import Source
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# Plain text is every model's default format, so it need not be sent in a request.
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
    source_settings = source.engine  # Despite its name, `engine` can describe any source.
    if not isinstance(source_settings, ServerSettings):
        if is_plain_text:
            return {}
        raise UspaceError(
            "Only a server can enforce response_format. Serve the model and load it with "
            "base_url=, or ask for the format in the prompt."
        )
    # Even a request for plain text is refused here, since it would not override `extra_body`.
    if "response_format" in source_settings.extra_body:
        raise UspaceError(
            "extra_body sets response_format for every request. Drop it there, or in this call."
        )
    return {} if is_plain_text else {"response_format": response_format}


def settings_with_fields(settings: RunSettings, fields: Json) -> RunSettings:
    """Return the settings with the request `fields` added to the server's `extra_body`.

    The settings are returned unchanged if the source is not a server.
    """
    source_settings = settings.engine
    if not fields or not isinstance(source_settings, ServerSettings):
        return settings
    extra_body = source_settings.extra_body | fields
    return settings.with_changes(engine=source_settings.with_changes(extra_body=extra_body))
