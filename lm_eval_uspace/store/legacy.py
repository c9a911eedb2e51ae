"""Converters from what earlier releases stored to today's form.

The readers of run folders and gates call these as they read. Only this module and
`legacy_labels.py` know an older format, and neither writes a file. Release 0.1 wrote run folders of
format 1, release 0.2 wrote formats 1 and 2, release 0.3 wrote format 3, and today's is 4. Gates
have format numbers of their own.
"""

import json
import re
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from lm_eval_uspace.data.item import OWN_FILE_PREFIX, Item, ItemSet
from lm_eval_uspace.data.prompts import WORDINGS
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json, digest, library_version

# A glob pattern for the name of an item's file, which is a hash of 24 hexadecimal digits.
_ITEM_STEM = "?" * 24
# The version number that format 2 hashed into each verdict's key.
_VERDICT_KEY_VERSION = 1
# A field in a wording, such as `{question}`.
_PLACEHOLDER = re.compile(r"{\w+}")
# A default wording can be recognised by this many of its first characters.
_WORDING_PREFIX_LENGTH = 40


def read_settings(manifest: Json) -> RunSettings:
    """Return a manifest's settings, as this release would have written them."""
    stored = dict(manifest["settings"])
    # `extras_sha256` is the hash of a model's custom code or adapters. A manifest of format 1 or 2
    # may have it at the top level. Today a manifest has it directly under "settings", from where
    # `from_json` reads it into `RunSettings.weights`.
    if manifest.get("extras_sha256"):
        stored["extras_sha256"] = manifest["extras_sha256"]
    # `from_json` converts two old values. It ignores vLLM's option `language_model_only`, which
    # release 0.1 stored, and it hides the API keys that release 0.2 stored in `extra_body`.
    return RunSettings.from_json(stored)


def comparable_settings(settings: RunSettings, manifest: Json) -> RunSettings:
    """Return `settings` in a form that can be compared with the settings in an older manifest.

    A manifest of format 1 may not have recorded `extras_sha256`, the hash of a model's custom code
    or adapters. The hash is then removed from `settings` too.
    """
    records_extras = manifest["format"] > 1 or "extras_sha256" in manifest
    # `weights` is None for answers from a server or a file that were not replayed.
    if records_extras or not settings.weights:
        return settings
    return settings.with_changes(weights=settings.weights.with_changes(extras_sha256=None))


def cell_fields(stored: Json) -> Json:
    """Return the contents of a `cell.json` in today's form.

    Format 2 could record `labels` as the grading rule, which meant the rule `paper`, overruled by
    any labels. Today labels overrule every rule, so plain `paper` has the same meaning.
    """
    if stored["grading"] == "labels":
        return {**stored, "grading": "paper"}
    return stored


def last_run(folder: Path, items: ItemSet) -> Json:
    """Reconstruct the `last-run.json` of a cell of release 0.1, which had no such file.

    Returns:
        The `date` of the newest trace file, and the `--metadata` that selects these items.
    """
    files = list(folder.glob(f"{_ITEM_STEM}.safetensors"))
    if not files:  # The cell has no trace yet.
        files = [folder / "cell.json"]
    date = datetime.fromtimestamp(max(path.stat().st_mtime for path in files), timezone.utc)

    metadata: Json
    if items.source.startswith(OWN_FILE_PREFIX):
        metadata = {"file": items.source.removeprefix(OWN_FILE_PREFIX)}
    elif items.is_paper:  # The paper's selection of items is the default.
        metadata = {}
    else:
        # The metadata key "items" is the number of rows to draw from the data set. Of those rows,
        # `size` became items, and `left_out` were dropped because they had no question or no gold.
        metadata = {"items": items.size + items.left_out}
    return {"date": date.isoformat(), "metadata": metadata}


def imported_item(item: Item, task: str, manifest: Json) -> Item:
    """Return a stored item, marked if an old import may have dropped its earlier messages.

    Up to format 3, an answer that was imported without a task kept only the last message of its
    request. If all requests had the same system message, that message was stored as the run's
    instruction. But earlier turns, and system messages that differed between requests, were lost.
    Two items that end in the same message may then be different conversations, so the mark
    `has_lost_messages` makes other code compare the items' ids as well.
    """
    # Only folders that were created in format 4 or later have a `first_format`. Answers that are
    # imported without a task get the task name "imported".
    is_old_import = "first_format" not in manifest and task == "imported"
    if not is_old_import:
        return item
    if item.messages:  # The whole conversation was stored.
        return item
    if not item.prompt:  # The answer was imported without its request, so nothing was dropped.
        return item
    # For each property of the imported requests, the manifest lists the distinct values that
    # occurred, as in {"prompt.system": ["Be brief."], "earlier turns": [False, True]}.
    requests = manifest.get("requests", {})
    system_messages_differ = len(requests.get("prompt.system", ())) > 1
    any_had_earlier_turns = True in requests.get("earlier turns", ())
    if any_had_earlier_turns or system_messages_differ:
        return replace(item, has_lost_messages=True)
    return item


def record_key(record: Json) -> str:
    """Return the key under which an artifact's JSON record was stored.

    The key is the hash of the artifact's inputs. Release 0.1 stored only the key's first 13
    hexadecimal digits, as an integer in `values["_inputs"]`. Only those digits are then returned.
    """
    if record.get("key"):
        return str(record["key"])
    return f"{record['values']['_inputs']:013x}"


class StoredVerdict(NamedTuple):
    """A verdict's record, with the run folder that it was read from."""

    run_folder: Path
    record: Json


class _CellVerdict(NamedTuple):
    """A verdict's record of format 2, with the folder of the cell that holds it."""

    cell_folder: Path
    record: Json


class CellVerdicts:
    """An index of the judges' verdicts in run folders of format 2.

    That format kept the verdicts in each cell's folder, keyed by a hash of the item and the answer.
    It also kept the string rules' verdicts, but we ignore those, since they are quick to recompute.

    Attributes:
        rules: The grading rules that have verdicts in the index: {"judge"}, or the empty set.
    """

    def __init__(self, runs: list[Path]) -> None:
        self._verdicts_by_key: dict[str, list[_CellVerdict]] = {}
        for run_folder in runs:
            self._index(run_folder)
        self.rules = {"judge"} if self._verdicts_by_key else set()

    def _index(self, run_folder: Path) -> None:
        """Add one run folder's verdicts to the index."""
        pattern = f"traces/*/*/seed-*/verdicts/judge/{_ITEM_STEM}.json"
        for path in sorted(run_folder.glob(pattern)):
            # A damaged file is skipped, as it was by the release that wrote it.
            with suppress(OSError, ValueError, KeyError, TypeError):
                record = json.loads(path.read_bytes())
                # The path is <cell>/verdicts/judge/<file>.
                verdict = _CellVerdict(cell_folder=path.parents[2], record=record)
                self._verdicts_by_key.setdefault(record["key"], []).append(verdict)

    def find(self, rule: str, cell_folder: Path, trace: Trace) -> list[StoredVerdict]:
        """Return a rule's verdicts on a trace's answer.

        If the trace's cell, in `cell_folder`, has a verdict on the same item and answer, only that
        verdict is returned. Otherwise the matching verdicts of all other cells are returned.
        """
        if rule not in self.rules:
            return []
        matches = self._verdicts_by_key.get(format_2_key(rule, trace), [])
        in_this_cell = [match for match in matches if match.cell_folder == cell_folder]
        if in_this_cell:
            matches = in_this_cell
        elif not trace.item.prompt:
            # An imported answer may have no prompt, and so little more than an id to identify its
            # question. Another import may use the same id for a different question.
            return []
        # A cell's folder is <run>/traces/<task>/<hash>/<seed>.
        return [StoredVerdict(match.cell_folder.parents[3], match.record) for match in matches]


def format_2_key(rule: str, trace: Trace) -> str:
    """Return the hash under which format 2 stored a rule's verdict on this answer.

    `rule` is "judge" for `CellVerdicts`, and "labels" for `legacy_labels.py`. Format 2 stored a
    person's labels as the verdicts of a rule with that name.
    """
    if rule == "labels":
        return digest([_VERDICT_KEY_VERSION, trace.item.prompt, trace.answer])
    # The key included the version of the library math-verify, even for items that are not maths. So
    # a stored verdict is found only while the same version of math-verify is installed.
    checker_version = library_version("math-verify")
    return digest([_VERDICT_KEY_VERSION, checker_version, trace.item.to_dict(), trace.answer])


def gate_fields(stored: Json) -> Json:
    """Return the contents of a gate's file in today's form.

    The key `holds_for` has the conditions under which the gate is valid. In a gate of format 1:

    - The `wordings` are not prompt templates, but the text before and after the questions.
    - There are no `budgets`, so we take them from the settings of the gate's run.
    - The settings lack `extras_sha256`, the hash of a model's custom code or adapters.
    """
    if stored["format"] > 1:
        return stored
    conditions = dict(stored["holds_for"])
    conditions["wordings"] = _recognise_wordings(conditions["wordings"])
    budgets = []
    if conditions["settings"]:  # None for a gate that was made from a score table.
        settings = read_settings(conditions)  # Like a manifest, `conditions` has `settings`.
        if settings.generation:  # None if the run generated nothing, as with imported answers.
            budgets = list(settings.generation.budgets.values())
        conditions["settings"] = settings.to_json()
        # When a gate checks whether it is valid for a run, it skips the settings listed here.
        conditions["unknown"] = ["extras_sha256"]
    return {**stored, "holds_for": conditions, "budgets": budgets}


def _recognise_wordings(surroundings: list[list[str]]) -> list[list[str]]:
    """Return `[kind, wording]` for each default wording that occurs in the text that a gate stored.

    The releases that wrote gates of format 1 supported only the default wordings.

    Args:
        surroundings: Pairs of the text before a question and the text after it. Each has only as
            much text as all the prompts had in common.
    """
    text = "".join("".join(pair) for pair in surroundings)
    recognised = []
    for kind, wording in WORDINGS.items():
        if _occurs_in(wording, text):
            recognised.append([kind, wording])
    return recognised


def _occurs_in(wording: str, stored_text: str) -> bool:
    """Return whether a gate's stored text has a recognisable part of a wording.

    The whole wording never occurs, because the prompts had their placeholders filled in.
    """
    longest_fixed_part = max(_PLACEHOLDER.split(wording), key=len)
    if longest_fixed_part in stored_text:
        return True
    # The "choice" wording is "The following are ... questions (with answers){about}. Think step by
    # step ...". If `{about}` differed between the prompts, the gate stored only the opening.
    opening = wording[:_WORDING_PREFIX_LENGTH]
    return opening in stored_text


def server_traits(manifest: Json, thinking: bool | None) -> Json:
    """Return what a manifest records about its server's behaviour.

    Release 0.2 recorded no traits. The only known trait is then whether the model thinks, which
    comes from the user's option `thinking`. If the user did not set it (None), we assume that the
    model does not think.
    """
    traits = manifest.get("server", {}).get("traits")
    if traits:
        return dict(traits)
    return {"thinks": bool(thinking)}
