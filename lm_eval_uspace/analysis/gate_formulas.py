"""Check that a user's score is computed by the same formula as when the gate was calibrated.

A gate's file contains no code. For each user-defined score, it records the formula's `version` and
its `source`, such as a package. The gate defers an answer if `why_not_formula` returns a reason.
"""

from collections.abc import Mapping
from typing import Any

from lm_eval_uspace.scores.compute import Scores
from lm_eval_uspace.scores.registry import user_formulas
from lm_eval_uspace.utils.files import Json


def why_not_formula(
    name: str, wanted: Json, scores: Mapping[str, Any], *, is_given: bool
) -> str | None:
    """Return why the gate cannot use this score for an answer, or None if no problem is found.

    The gate's version of the formula is compared with the version that `scores` records, or else
    with the formula that is registered in this process. If neither exists, the check is skipped.

    Args:
        name: The score's name.
        wanted: The formula's `version` and `source`, as the gate's file has them.
        scores: The answer's scores. A `Scores` object also records each formula's version, and why
            a score is absent. A plain dict records neither.
        is_given: Whether the answer has a value for this score.
    """
    registered = user_formulas().get(name)  # None unless a plugin or `@scorer` has defined it.
    if not is_given and not registered:
        return (
            f"the gate needs the score {name} from {wanted['source']}, which is not installed. "
            "Install that, or define the function under @scorer"
        )
    found_version = scores.versions.get(name) if isinstance(scores, Scores) else None
    if not found_version and registered:
        found_version = registered.version
    if found_version and found_version != wanted["version"]:
        return (
            f"the gate was made with version {wanted['version']} of the score {name}, from "
            f"{wanted['source']}, and the formula here is version {found_version}. Restore that "
            "formula, or calibrate again"
        )
    # `absent` maps each score that could not be computed for this answer to the reason.
    if not is_given and isinstance(scores, Scores) and name in scores.absent:
        return f"it has no usable {name}: {scores.absent[name]}"
    return None
