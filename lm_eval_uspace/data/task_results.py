"""Turn what a built-in task made of one answer into our verdicts and predictions.

A task's *filter* extracts a prediction from the model's text, and its metrics grade that. Their
results are read in the same way from a running task and from its log.
"""

import re
import string
from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np

from lm_eval_uspace.utils.files import Json

TaskVerdicts = Mapping[str, bool | None]
"""A built-in task's verdicts on one answer, each named as in lm-eval's results: `metric,filter`.

None stands for a metric whose value is not 0 or 1.
"""
# An unfiltered response of more words than this is free text rather than a prediction. The
# number is a choice.
_MOST_PREDICTION_WORDS = 8
# The characters that two options of lm-eval's `exact_match` remove.
_IGNORED_CHARACTERS = {"ignore_punctuation": string.punctuation, "ignore_numbers": string.digits}


def task_verdicts(
    metrics: Json, filter_name: str, listed: Iterable[str], higher_is_better: Json
) -> TaskVerdicts:
    """Turn the values of a built-in task's metrics on one answer into verdicts.

    Args:
        metrics: The metrics' values by name.
        filter_name: The filter under which they were computed.
        listed: The metrics' names in the order of the task's configuration. The verdicts follow
            this order rather than that of `metrics`, since the first one grades by default.
        higher_is_better: For each metric, whether 1 means right. If it is not given, 1 does.
    """
    names = [name for name in listed if name in metrics]
    names += [name for name in metrics if name not in names]
    verdicts = {}
    for name in names:
        value = metrics[name]
        is_right = None
        if isinstance(value, Real | np.bool_) and value in (0, 1):
            good_value = 0 if higher_is_better.get(name) is False else 1
            is_right = bool(value == good_value)
        verdicts[f"{name},{filter_name}"] = is_right
    return verdicts


def as_prediction(filtered: object, response: object) -> str:
    """Return the prediction that a built-in task's filter extracted from a response.

    The result is "" if the filter found nothing, or only passed on a long response unchanged.
    """
    text = filtered.strip() if isinstance(filtered, str) else ""
    is_free_text = text == str(response).strip() and len(text.split()) > _MOST_PREDICTION_WORDS
    if is_free_text or text == "[invalid]":  # lm-eval's filters give that if they find nothing.
        return ""
    return text


def task_predictions(
    filtered: object, response: object, filter_name: str, metric_list: Iterable[Json] | None
) -> dict[str, str]:
    """Return a filter's prediction, in one or two forms.

    The prediction as it was extracted is under the filter's name. The metric `exact_match` can be
    told to ignore parts of a text, so that for GSM8K `$1,000.` equals `1000`. A vote among samples
    must treat those as equal too. So if the metric has such options, the prediction without the
    ignored parts is added under `exact_match,<filter>`.

    Args:
        filtered: What the filter made of the response.
        response: The model's text.
        filter_name: The filter that gave `filtered`.
        metric_list: The task's metrics with their options, from its configuration.
    """
    prediction = as_prediction(filtered, response)
    predictions = {filter_name: prediction}
    for options in metric_list or ():
        # The options in question are `regexes_to_ignore`, `ignore_case` and the like.
        is_lenient = any(value for name, value in options.items() if "ignore" in name)
        if options.get("metric") == "exact_match" and is_lenient:
            compared = prediction
            for pattern in options.get("regexes_to_ignore") or ():
                compared = re.sub(pattern, "", compared)
            if options.get("ignore_case"):
                compared = compared.lower()
            for option, ignored in _IGNORED_CHARACTERS.items():
                if options.get(option):
                    compared = compared.translate(str.maketrans("", "", ignored))
            predictions[f"exact_match,{filter_name}"] = compared
    return predictions
