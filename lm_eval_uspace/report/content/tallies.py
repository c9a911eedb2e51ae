"""Write phrases that summarise several scopes, such as "in 2 of 6 models" or "50.1 to 77.0".

A report section that has results for several scopes opens with such a summary. The details of each
scope follow in a collapsible subsection.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.utils.formatting import join_with_and, percent
from lm_eval_uspace.utils.grouping import group_by

# If more scopes than this share an outcome, a summary gives their number but not their names.
_MAX_NAMED_SCOPES = 3


def outcome_sentences(outcomes: Mapping[Scope, str]) -> Iterator[str]:
    """Yield a sentence for each distinct outcome, the commonest first.

    Args:
        outcomes: A clause for each scope, such as "U-Lens beats Length". It becomes the sentence
            "U-Lens beats Length in 2 of 6 models (Gemma and Qwen)."
    """
    all_scopes = list(outcomes.keys())
    groups = group_by(all_scopes, lambda scope: outcomes[scope])
    for outcome in sorted(groups, key=lambda outcome: -len(groups[outcome])):
        yield f"{outcome} in {count_out_of(groups[outcome], all_scopes)}."


def count_out_of(some: Collection[Scope], all_scopes: Collection[Scope]) -> str:
    """Return a phrase for how many of `all_scopes` are in the subset `some`.

    Examples are "all 6 models", "both models", "5 of 6 tasks" and "2 of 6 tasks (math and mmlu)".
    If there is only one scope, the phrase is its name, which says more than "1 of 1 models".
    """
    if len(all_scopes) == 1:
        return next(iter(all_scopes)).name
    total = count_with_noun(all_scopes)
    if len(some) == len(all_scopes):
        if len(some) > 2:
            return f"all {total}"
        return total.replace("2", "both", 1)  # "2 models" becomes "both models".
    if len(some) > _MAX_NAMED_SCOPES:
        return f"{len(some):,} of {total}"
    names = short_names(all_scopes)
    return f"{len(some)} of {total} ({join_with_and(names[scope] for scope in some)})"


def count_with_noun(scopes: Collection[Scope]) -> str:
    """Return the number of scopes with a noun, as in "6 models" or "4 tasks"."""
    return f"{len(scopes):,} {scope_noun(scopes)}"


def scope_noun(scopes: Collection[Scope]) -> str:
    """Return what to call the scopes, depending on whether they differ in model, task or both."""
    n_models = len({scope.model for scope in scopes})
    if n_models == len(scopes):  # Each scope has a different model.
        return "model" if n_models == 1 else "models"
    if n_models == 1:  # The scopes share one model, so they differ in their task.
        return "tasks"
    return "pairs of model and task"


def short_names(scopes: Collection[Scope]) -> dict[Scope, str]:
    """Name each scope by its model or its task if that is enough, and otherwise by both."""
    n_models = len({scope.model for scope in scopes})
    if n_models == len(scopes):
        return {scope: scope.model for scope in scopes}
    if n_models == 1:
        return {scope: scope.task for scope in scopes}
    return {scope: scope.name for scope in scopes}


def median_ignoring_nan(values: Iterable[float]) -> float:
    """Return the median of the values that are not NaN, or NaN if there are none."""
    known = _without_nan(values)
    return float(np.median(known)) if known else math.nan


def value_range(values: Iterable[float], *, signed: bool = False) -> str:
    """Format the range of some fractions in percent, as in "50.1 to 77.0".

    NaN values are ignored. If fewer than two values remain, the result is "". With `signed`,
    positive numbers get a plus sign.
    """
    known = _without_nan(values)
    if len(known) < 2:
        return ""
    return f"{percent(min(known), signed=signed)} to {percent(max(known), signed=signed)}"


def median_and_range(values: Collection[float], *, signed: bool = False) -> str:
    """Format the median of some fractions and their range, as in "64.0 (range 50.1 to 77.0)"."""
    middle = percent(median_ignoring_nan(values), signed=signed)
    spread = value_range(values, signed=signed)
    return f"{middle} (range {spread})" if spread else middle


def _without_nan(values: Iterable[float]) -> list[float]:
    return [value for value in values if not math.isnan(value)]
