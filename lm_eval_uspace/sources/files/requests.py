"""Record how imported chat completions were asked for, as far as their files hold the requests.

The manifest lists the requests' distinct values under `requests`, so that a gate can check what
was really sent.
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
    # The kind is stored with the wording, since each kind of question has its own.
    return RequestSettings.from_body(request).with_changes(wording=[item.kind, wording])


def record_requests_in_manifest(run: Run, requests: Iterable[RequestSettings]) -> None:
    """Add the requests' values to the run's manifest.

    Raises:
        UspaceError: If the run has a single value for a setting, and these requests all have
            another.
    """
    earlier = run.manifest.get("requests", {})
    # Like `earlier`, this maps each setting to the list of its different values.
    new = distinct_values(requests)
    # `request_mismatches` lists the settings whose new value is not among the earlier ones. Each
    # conflict has the setting's `name`, and its two values as texts in `shown_values`.
    conflicts = request_mismatches(_constant(earlier), _constant(new))
    if conflicts:
        earlier_value, new_value = conflicts[0].shown_values
        raise UspaceError(
            f"These requests have {conflicts[0].name} {new_value:.80}, and those in {run.path} "
            f"{earlier_value:.80}, so they are not one run. Import them with another "
            "run_dir in --model_args, and report on each folder apart."
        )
    # `distinct_values` merges requests into the earlier values, but the iterator `requests` is used
    # up. So each new value is wrapped in a request that has only that one setting.
    new_values = []
    for key, values in new.items():
        new_values += [RequestSettings.from_json({key: value}) for value in values]
    if new_values:
        run.note({"requests": distinct_values(new_values, earlier)})


def _constant(values_by_key: dict[str, list]) -> dict[str, list]:
    """Return only the settings that have a single value."""
    return {key: values for key, values in values_by_key.items() if len(values) == 1}
