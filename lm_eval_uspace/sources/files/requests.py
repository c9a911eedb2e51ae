"""Record how imported chat completions were asked for, as far as their files hold the requests.

The requests are not among a run's settings, since the same answers can be imported with or without
them. The manifest lists their distinct values under `requests` instead, so that a gate can check
what was really sent.
"""

from collections.abc import Sequence

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import WORDINGS, fill_wording
from lm_eval_uspace.sources.chat.traits import NEUTRAL
from lm_eval_uspace.store.run import MAX_REQUEST_VALUES, Run
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.redaction import hide_secrets

# These request fields change no answer, or are recorded under a name of their own.
_NOT_FURTHER = {
    "model", "messages", "temperature", "top_p", "logprobs", "top_logprobs", "max_tokens",
    "max_completion_tokens", "seed", "n", "stream", "user", "metadata", "store", "service_tier",
    "prompt_cache_key", "safety_identifier", "return_token_ids",
}  # fmt: skip
# The roles under which a system instruction is sent.
_OF_THE_SYSTEM = ("system", "developer")


def how_asked(item: Item, request: Json, own_wording: str) -> Json:
    """Return one request's wording and settings, by name.

    The wording is the prompt with `{question}` in place of the question. `own_wording` is the
    task's custom wording, or "" if it uses the default.
    """
    *earlier, last = request["messages"]
    wording = own_wording or WORDINGS[item.kind]
    if last["content"] != item.prompt:
        # With its options, as a wording that has no place for them puts those after the question.
        question = fill_wording("{question}", item.question, item.options)
        wording = last["content"].replace(question, "{question}")
    system = [one["content"] for one in earlier if one.get("role") in _OF_THE_SYSTEM]
    asked = {
        "wording": [item.kind, wording],
        "prompt.system": next(iter(system), None),
        "earlier turns": len(earlier) > len(system),
    }
    if isinstance(temperature := request.get("temperature"), int | float):
        asked["generation.temperature"] = temperature
    if temperature != 0 and isinstance(request.get("top_p"), int | float):
        asked["generation.top_p"] = request["top_p"]
    if len(request) > 1:  # Bare messages do not show what else was sent.
        asked["further fields"] = further_fields(request)
    return asked


def further_fields(body: Json) -> Json:
    """Return a request's fields, other than sampling and messages, that can change its answer."""
    own = {name: value for name, value in body.items() if name not in _NOT_FURTHER}
    changed = {name: value for name, value in own.items() if value not in (None, NEUTRAL.get(name))}
    return dict(hide_secrets(changed))


def note_requests(run: Run, requests: Sequence[Json]) -> None:
    """Add the values in `requests`, which are results of `how_asked`, to the run's manifest.

    Raises:
        UspaceError: If the run has a single value for a setting, and these requests all have
            another.
    """
    before, new = run.manifest.get("requests", {}), _distinct({}, requests)
    for name in sorted(before.keys() & new.keys() - {"wording"}):
        if len(before[name]) == len(new[name]) == 1 and before[name] != new[name]:
            raise UspaceError(
                f"These requests have {name} {new[name][0]!r:.80}, and those in {run.path} "
                f"{before[name][0]!r:.80}, so they are not one run. Import them with another "
                "run_dir in --model_args, and report on each folder apart."
            )
    if new:
        run.note({"requests": _distinct(before, requests)})


def _distinct(known: dict[str, list], requests: Sequence[Json]) -> dict[str, list]:
    """Return `known` extended by the requests' distinct values for each name.

    A list stops growing one value beyond `MAX_REQUEST_VALUES`, which shows that it overflowed.
    """
    found = {name: list(values) for name, values in known.items()}
    for name, value in (pair for asked in requests for pair in asked.items()):
        values = found.setdefault(name, [])
        if value not in values and len(values) <= MAX_REQUEST_VALUES:
            values.append(value)
    return found
