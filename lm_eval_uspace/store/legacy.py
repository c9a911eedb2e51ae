"""What earlier releases stored, lifted to today's form as it is read.

No other module knows an older format, and nothing here writes. Format 1 is release 0.1's, and
release 0.2 wrote formats 1 and 2.
"""

import json
import re
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from pathlib import Path

from lm_eval_uspace.data.item import OWN_FILE, ItemSet
from lm_eval_uspace.data.prompts import WORDINGS
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest, library_version
from lm_eval_uspace.utils.redaction import without_secrets


def settings_of(manifest: Json) -> RunSettings:
    """A manifest's settings, as this release would have written them."""
    stored = dict(manifest["settings"])
    # Up to format 2 this hash stood beside the settings, unless two folders differed in it.
    if manifest.get("extras_sha256"):
        stored["extras_sha256"] = manifest["extras_sha256"]
    # Release 0.1 counted this argument of vLLM, which changes no token.
    if "engine" in stored:
        engine = {k: v for k, v in stored["engine"].items() if k != "language_model_only"}
        stored["engine"] = without_secrets(engine)  # Release 0.2 stored `extra_body` whole.
    return RunSettings.from_json(stored)


def as_far_as_noted(settings: RunSettings, manifest: Json) -> RunSettings:
    """`settings` without what this manifest's release did not note, to compare the two."""
    if manifest["format"] > 1 or "extras_sha256" in manifest or not settings.weights:
        return settings
    return replace(settings, weights=replace(settings.weights, extras_sha256=None))


def cell_fields(stored: Json) -> Json:
    """Format 2 could record `labels` as a cell's rule, which meant labels over `paper`."""
    return {**stored, "grading": "paper"} if stored["grading"] == "labels" else stored


def last_run(folder: Path, items: ItemSet) -> Json:
    """The date and `--metadata` of a cell of release 0.1, which stored neither."""
    files = [*folder.glob(f"{'?' * 24}.safetensors")] or [folder / "cell.json"]
    date = datetime.fromtimestamp(max(path.stat().st_mtime for path in files), timezone.utc)
    chosen: Json = {} if items.is_paper else {"items": items.size + items.left_out}
    if items.source.startswith(OWN_FILE):
        chosen = {"file": items.source.removeprefix(OWN_FILE)}
    return {"date": date.isoformat(), "metadata": chosen}


def record_key(record: Json) -> str:
    """Release 0.1 kept an added score's key among its values, as a number of 52 bits."""
    return record.get("key") or f"{record['values']['_inputs']:013x}"


class CellVerdicts:
    """Labels and judges' verdicts of format 2, which lay in each cell under a hash of the prompt.

    The string rules' verdicts there are passed over, since they are quickly made again.
    """

    def __init__(self, runs: list[Path]) -> None:
        self._records: dict[tuple[str, str], list[tuple[Path, Json]]] = {}
        for rule in ("labels", "judge"):
            pattern = f"traces/*/*/seed-*/verdicts/{rule}/{'?' * 24}.json"
            for path in (path for run in runs for path in sorted(run.glob(pattern))):
                with suppress(OSError, ValueError, KeyError, TypeError):  # Then as now, it is lost.
                    record = json.loads(path.read_bytes())
                    found = path.parents[2], record
                    self._records.setdefault((rule, record["key"]), []).append(found)
        self.rules = {rule for rule, _ in self._records}

    def find(self, rule: str, cell: Path, trace: Trace) -> list[tuple[Path, Json]]:
        """Each with its run folder. The cell's own verdict on the item comes first."""
        if rule not in self.rules:
            return []
        item = trace.item
        graded = (
            [item.prompt] if rule == "labels" else [library_version("math-verify"), asdict(item)]
        )
        found = self._records.get((rule, digest([1, *graded, trace.answer])), [])
        own = [one for one in found if one[0] == cell and one[1]["id"] == item.id]
        # An imported answer may have no prompt, and then nothing shows that it is the same one.
        return [(folder.parents[3], record) for folder, record in own or found * bool(item.prompt)]


def gate_fields(stored: Json) -> Json:
    """A gate of format 1 noted only the text around its questions, and no budget of its own."""
    if stored["format"] > 1:
        return stored
    holds = dict(stored["holds_for"])
    around = "".join(text for pair in holds["wordings"] for text in pair)
    # Only the usual wordings could be run then. Each is known by its longest fixed part.
    parts = {kind: max(re.split(r"{\w+}", text), key=len) for kind, text in WORDINGS.items()}
    known = [
        kind for kind, part in parts.items() if part in around or WORDINGS[kind][:40] in around
    ]
    holds["wordings"] = [[kind, WORDINGS[kind]] for kind in known]
    budgets = []
    if holds["settings"]:
        settings = settings_of(holds)
        budgets = list(settings.generation.budgets.values()) if settings.generation else []
        holds |= {"settings": settings.to_json(), "unknown": ["extras_sha256"]}
    return {**stored, "holds_for": holds, "budgets": budgets}


def server_traits(manifest: Json, thinking: bool | None) -> Json:
    """Release 0.2 noted none, and took the user's word on thinking."""
    return manifest.get("server", {}).get("traits") or {"thinks": bool(thinking)}
