"""How imported chat completions were asked for, as far as their files hold the requests.

It is no setting of the run, since the same answers can come with their requests or without. The
manifest notes it, so that a gate holds for what was really sent.
"""

from collections.abc import Iterable

from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import WORDINGS, worded
from lm_eval_uspace.files import Json
from lm_eval_uspace.store.run import MOST_REQUEST_VALUES, Run


def how_asked(item: Item, request: Json, own_wording: str) -> Json:
    """One request's wording, system message and sampling. `own_wording` is the task's, if any."""
    *earlier, last = request["messages"]
    wording = own_wording or WORDINGS[item.kind]
    if last["content"] != item.prompt:
        # With its options, as a wording that has no place for them puts those after the question.
        question = worded("{question}", item.question, item.options)
        wording = last["content"].replace(question, "{question}")
    system = next((one["content"] for one in earlier if one.get("role") == "system"), None)
    asked = {"wording": [item.kind, wording], "prompt.system": system}
    if isinstance(temperature := request.get("temperature"), int | float):
        asked["generation.temperature"] = temperature
    if temperature != 0 and isinstance(request.get("top_p"), int | float):
        asked["generation.top_p"] = request["top_p"]
    return asked


def note_requests(run: Run, requests: Iterable[Json]) -> None:
    """Add to the distinct values that the manifest lists under each name."""
    noted = {name: list(values) for name, values in run.manifest.get("requests", {}).items()}
    for name, value in (pair for asked in requests for pair in asked.items()):
        values = noted.setdefault(name, [])
        if value not in values and len(values) <= MOST_REQUEST_VALUES:
            values.append(value)
    if noted:
        run.note({"requests": noted})
