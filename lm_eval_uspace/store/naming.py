"""Short tags, such as `block=25`, that tell several runs of one model apart in a report.

A tag lists the settings in which the runs differ, under the names that a user types.
"""

import re
from collections.abc import Sequence

from lm_eval_uspace.store.run import Run
from lm_eval_uspace.utils.formatting import flatten_settings, printable

# Maps a setting's dotted path in the manifest to the name that users know it by.
_TYPED_AS = {
    "block": "block",
    "engine.steer": "steer",
    "engine.name": "source",
    "dtype": "dtype",
    "generation.think_budget": "think_budget",
    "generation.temperature": "temperature",
    "generation.top_p": "top_p",
    "generation.top_k": "top_k",
    "prompt.system": "system",
    "basis.source": "lens",
}
# A longer value is shortened in the middle.
_LONGEST = 40


def named_settings(run: Run, wording: str) -> tuple[dict[str, str], dict[str, str]]:
    """Return a run's settings as short texts by name, in two groups.

    The first group has the settings that users set. The second has all others, which mostly
    follow from the first. `wording` is the task's prompt template, or "" for the default.
    """
    settings, flat = run.settings, flatten_settings(run.settings.to_json())
    usual = {name: flat.pop(key, "null") for key, name in _TYPED_AS.items()}
    budgets = settings.generation.budgets.values() if settings.generation else ()
    usual |= {
        "prompt": wording or "usual",
        "max_gen_toks": "/".join(map(str, sorted(set(budgets)))) or "null",
        "thinking": str(bool(settings.marker or settings.source == "api" and _thinks(run))),
        "revision": str(run.manifest.get("model_args", {}).get("revision", "main")),
    }
    others = {key: text[:8] if key.endswith("sha256") else text for key, text in flat.items()}
    others["run"] = run.fingerprint
    return {k: _short(v) for k, v in usual.items()}, {k: _short(v) for k, v in others.items()}


def distinguishing_tags(runs: Sequence[tuple[Run, str]]) -> list[str]:
    """Return a distinct tag, such as `block=25`, for each pair of a run and its wording.

    Every user-set setting that differs is listed. Any other is added only if it separates
    further runs. If tags still coincide, all get a serial number, as in `no=2`.
    """
    usual, others = zip(*(named_settings(*one) for one in runs), strict=True)
    tags: list[list[str]] = [[] for _ in runs]

    def with_setting(name: str, values: Sequence[dict[str, str]]) -> list[list[str]]:
        return [
            [*tag, f"{name}={own.get(name, 'off')}"] for tag, own in zip(tags, values, strict=True)
        ]

    for name in usual[0]:
        if len({own[name] for own in usual}) > 1:
            tags = with_setting(name, usual)
    for name in sorted({name for own in others for name in own}, key=_plainest_first):
        if _distinct(longer := with_setting(name, others)) > _distinct(tags):
            tags = longer
    # Two wordings can begin alike.
    is_clear = _distinct(tags) == len(runs)
    return [", ".join(tag + [f"no={n}"] * (not is_clear)) for n, tag in enumerate(tags, 1)]


def has_tag(run: Run, wording: str, tag: str) -> bool:
    """Return whether `distinguishing_tags` could have given the run this tag."""
    usual, others = named_settings(run, wording)
    known = others | usual
    pairs = (pair.partition("=") for pair in tag.split(", "))
    return all(name == "no" or known.get(name, "off") == value for name, _, value in pairs)


def _thinks(run: Run) -> bool:
    """Return whether the run's server was seen to think."""
    return bool(run.manifest.get("server", {}).get("traits", {}).get("thinks"))


def _plainest_first(name: str) -> tuple[bool, bool, bool, str]:
    """Return a sort key: plain settings, the weights' hash, other hashes, the fingerprint."""
    return name == "run", name != "weights_sha256", name.endswith("sha256"), name


def _distinct(tags: list[list[str]]) -> int:
    """Count the different tags."""
    return len(set(map(tuple, tags)))


def _short(text: str) -> str:
    """Shorten a value, and remove the brackets and commas that delimit a tag and its parts."""
    text = " ".join(re.sub(r"[][,]", " ", printable(text)).split())
    if len(text) > _LONGEST:
        return f"{text[: _LONGEST // 2]}...{text[-_LONGEST // 2 :]}"
    return "off" if text == "null" else text
