"""Record the request settings of imported chat completions, if their files include the requests.

The manifest's field `requests` lists the distinct values of each setting, as in
`{"generation.temperature": [0.0, 0.7]}`. A gate uses these values to check that a new request has
the same settings as the requests on which the gate was fitted.
"""

from collections.abc import Iterable

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import infer_wording
from lm_eval_uspace.store.request_settings import (
    RequestSettings,
    distinct_values,
    request_mismatches,
)
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def request_settings_of(item: Item, request: Json, own_wording: str) -> RequestSettings:
    """Return one request's settings, with its wording.

    The wording is the prompt with `{question}` in place of the question. `own_wording` is the
    task's custom wording, or "" if it uses the default.
    """
    wording = infer_wording(item, request["messages"][-1]["content"], own_wording)
    # The wording differs between kinds of question, so it is stored together with the kind.
    return RequestSettings.from_body(request).with_changes(wording=[item.kind, wording])


def record_requests_in_manifest(run: Run, requests: Iterable[RequestSettings]) -> None:
    """Add the requests' values to the run's manifest.

    Raises:
        UspaceError: If the run's earlier requests all have one value for a setting, and the new
            requests all have a different one.
    """
    # Both `earlier` and `new` map each setting to the list of its distinct values.
    earlier = run.manifest.get("requests", {})
    new = distinct_values(requests)
    conflicts = request_mismatches(_single_valued(earlier), _single_valued(new))
    if conflicts:
        setting = conflicts[0].name
        earlier_text, new_text = conflicts[0].shown_values
        raise UspaceError(
            f"These requests have {setting} {new_text:.80}, and those in {run.path} have "
            f"{earlier_text:.80}, so they are not one run. Import them with another run_dir in "
            "--model_args, and report on each folder separately."
        )
    if new:
        run.note({"requests": _merged(earlier, new)})  # This saves the field in the manifest.


def _merged(earlier: dict[str, list], new: dict[str, list]) -> dict[str, list]:
    """Return each setting's earlier values, followed by the new values that are not among them."""
    # `distinct_values` also limits the length of each list. It takes requests, so each new value
    # is passed as a request that has only that setting.
    requests = []
    for key, values in new.items():
        requests += [RequestSettings.from_json({key: value}) for value in values]
    return distinct_values(requests, earlier)


def _single_valued(values_by_key: dict[str, list]) -> dict[str, list]:
    """Return only the settings that have a single value."""
    return {key: values for key, values in values_by_key.items() if len(values) == 1}
