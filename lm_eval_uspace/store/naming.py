"""Short tags, such as `block=25`, that tell several runs of one model apart in a report.

A tag lists the settings in which the runs differ, under the names that a user types. Each setting
declares its name and its *prominence* in a `Setting` annotation. A `MAIN` setting is listed
whenever it differs. An `OTHER` setting is listed only if it is needed to tell the runs apart. So is
a `DERIVED` setting, which is tried last because it mostly follows from another setting.
"""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from lm_eval_uspace.store.run_folder import RunFolder
from lm_eval_uspace.store.schema import (
    Affects,
    NestedSettings,
    Prominence,
    Setting,
    SettingsModel,
    diff,
    setting_text,
)
from lm_eval_uspace.store.settings import RunSettings
from lm_eval_uspace.utils.formatting import printable

# A longer value is shortened in the middle.
_MAX_VALUE_LENGTH = 40
# A hash is shown by this many of its first digits.
_HASH_DIGITS = 8


class _NamedRun(SettingsModel):
    """Everything that a tag can list about a run and one of the wordings that it used.

    `diff` compares two such objects field by field. It skips a field that is declared to affect
    nothing, so every field here is declared with `Affects.TOKENS`, whether or not it does so.
    """

    settings: Annotated[RunSettings, NestedSettings(is_inline=True)]
    """Inline means that its fields are treated as fields of this class, with no prefix."""
    wording: Annotated[str, Setting(Affects.TOKENS, name="prompt", prominence=Prominence.MAIN)]
    """The task's prompt template, or "usual" for the default."""
    thinks: Annotated[str, Setting(Affects.TOKENS, name="thinking", prominence=Prominence.MAIN)]
    """Whether the model thinks: "True" or "False"."""
    revision: Annotated[str, Setting(Affects.TOKENS, prominence=Prominence.MAIN)]
    """The model's branch or commit on the hub."""
    run: Annotated[str, Setting(Affects.TOKENS, prominence=Prominence.DERIVED)]
    """The run's fingerprint, which tells runs apart if no other field does."""

    @classmethod
    def from_run(cls, run: RunFolder, wording: str) -> "_NamedRun":
        """Describe a run. `wording` is the task's prompt template, or "" for the default."""
        # A local model thinks if its settings have a `marker`. Whether a server's model thinks is
        # stored in the manifest, among the server's traits.
        server_thinks = run.manifest.get("server", {}).get("traits", {}).get("thinks")
        return cls(
            settings=run.settings,
            wording=wording or "usual",
            thinks=str(bool(run.settings.marker or server_thinks)),
            revision=str(run.manifest.get("model_args", {}).get("revision", "main")),
            run=run.fingerprint,
        )

    def texts(self) -> dict[str, str]:
        """Return each setting's value as a short text, by its name.

        Several values can share one name, and are then joined with slashes. For example, the
        budgets for two kinds of question give "64/4096". If the values under one name differ in
        prominence, only the most prominent ones are shown.
        """
        values_by_name: dict[str, list[Any]] = {}
        top_prominence_by_name: dict[str, Prominence] = {}
        # `entries` maps a path, such as ("generation", "top_p"), to one value and its declaration.
        entries = self.entries
        most_prominent_first = sorted(entries, key=lambda path: _rank(entries[path].setting))
        for path in most_prominent_first:
            entry = entries[path]
            if entry.name not in values_by_name:
                values_by_name[entry.name] = []
                top_prominence_by_name[entry.name] = entry.setting.prominence
            if entry.setting.prominence is top_prominence_by_name[entry.name]:
                values_by_name[entry.name].append(_shorten_if_hash(path, entry.value))

        texts = {}
        for name, values in values_by_name.items():
            # Whole numbers, such as budgets, are listed from small to large.
            if all(isinstance(value, int) for value in values):
                values.sort()
            distinct_texts = dict.fromkeys(_text_or_off(value) for value in values)
            texts[name] = _shorten("/".join(distinct_texts))
        return texts


def distinguishing_tags(runs: Sequence[tuple[RunFolder, str]]) -> list[str]:
    """Return a distinct tag, such as `block=25`, for each pair of a run and its wording.

    A run that used several wordings occurs in several pairs.

    Every `MAIN` setting whose text differs is listed. A less prominent setting is added only if it
    tells more runs apart. If two tags are still equal, every tag gets a number, such as `no=1`.
    """
    named_runs = [_NamedRun.from_run(run, wording) for run, wording in runs]
    texts = [named_run.texts() for named_run in named_runs]
    tags: list[tuple[str, ...]] = [() for _ in runs]
    listed_names = set()
    differences = diff(*named_runs)  # One for each setting that is not the same in all runs.
    for difference in sorted(differences, key=lambda difference: _rank(difference.setting)):
        name = difference.name
        # A run that lacks the setting shows it as "off".
        values = [text_by_name.get(name, "off") for text_by_name in texts]
        # Different values can have the same text, for example after shortening.
        all_look_alike = len(set(values)) == 1
        # Settings can share a name, as the budgets do, and each name is listed only once.
        if name in listed_names or all_look_alike:
            continue
        longer_tags = [(*tag, f"{name}={value}") for tag, value in zip(tags, values, strict=True)]
        is_main = difference.setting.prominence is Prominence.MAIN
        separates_more_runs = len(set(longer_tags)) > len(set(tags))
        if is_main or separates_more_runs:
            tags = longer_tags
            listed_names.add(name)

    # Two pairs with the same run get equal tags if their wordings are shortened to the same text.
    if len(set(tags)) < len(runs):
        tags = [(*tag, f"no={number}") for number, tag in enumerate(tags, start=1)]
    return [", ".join(tag) for tag in tags]


def has_tag(run: RunFolder, wording: str, tag: str) -> bool:
    """Return whether a report could have given the run this tag.

    The tag may also name a setting by its path in the manifest, such as `generation.temperature`.
    Earlier releases wrote such tags into a report's answers.csv.
    """
    named_run = _NamedRun.from_run(run, wording)
    text_by_name = {
        ".".join(path): _shorten(_text_or_off(_shorten_if_hash(path, entry.value)))
        for path, entry in named_run.entries.items()
    }
    text_by_name |= named_run.texts()
    for assignment in tag.split(", "):
        name, _, value = assignment.partition("=")
        is_serial_number = name == "no"  # As in `no=2`, which says nothing about the run.
        if not is_serial_number and text_by_name.get(name, "off") != value:
            return False
    return True


def _rank(setting: Setting) -> int:
    """Return a sort key that puts the most prominent settings first."""
    return setting.prominence.value  # `MAIN` is 1, `OTHER` is 2 and `DERIVED` is 3.


def _shorten_if_hash(path: tuple[str, ...], value: Any) -> Any:
    """Return the first digits of a hash, whose key ends in `sha256`, or else the whole value."""
    return value[:_HASH_DIGITS] if path[-1].endswith("sha256") else value


def _text_or_off(value: Any) -> str:
    return "off" if value is None else setting_text(value)


def _shorten(text: str) -> str:
    """Shorten a value, and remove the brackets and commas that delimit a tag and its parts."""
    text = " ".join(re.sub(r"[\[\],]", " ", printable(text)).split())
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    half = _MAX_VALUE_LENGTH // 2
    return f"{text[:half]}...{text[-half:]}"
