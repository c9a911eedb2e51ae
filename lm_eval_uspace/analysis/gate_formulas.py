"""Check that a user's score reaches a gate from the formula that the gate was made with.

A gate holds no code. For each user's score that it reads, its file has the formula's `version` and
its `source`, such as a package. It defers any answer for which `why_not_formula` has a reason.
"""

from collections.abc import Mapping
from typing import Any

from lm_eval_uspace.scores.compute import Scores
from lm_eval_uspace.scores.registry import user_formulas
from lm_eval_uspace.utils.files import Json


def why_not_formula(
    name: str, wanted: Json, scores: Mapping[str, Any], *, is_given: bool
) -> str | None:
    """Return why an answer lacks a value from the gate's version of a formula, or None.

    A value in a plain dict carries no version. It is assumed to come from the formula that is
    registered in this process. If none is, the caller has computed the value, and is trusted.

    Args:
        name: The score's name.
        wanted: The formula's `version` and `source`, as the gate's file has them.
        scores: The answer's scores. Only a `Scores` knows their versions, and why some are absent.
        is_given: Whether the answer has a value of this score.
    """
    registered = user_formulas().get(name)
    if not is_given and not registered:
        return (
            f"the gate needs the score {name} from {wanted['source']}, which is not installed. "
            "Install that, or define the function under @scorer"
        )
    version = scores.versions.get(name) if isinstance(scores, Scores) else None
    if not version and registered:
        version = registered.version
    if version and version != wanted["version"]:
        return (
            f"the gate was made with version {wanted['version']} of the score {name}, from "
            f"{wanted['source']}, and the formula here is version {version}. Restore that "
            "formula, or calibrate again"
        )
    # `absent` maps each score that could not be computed for this answer to the reason.
    if not is_given and isinstance(scores, Scores) and name in scores.absent:
        return f"it has no usable {name}: {scores.absent[name]}"
    return None
