"""Convert a built-in task's results on one answer into our verdicts and predictions.

lm-eval calls the model's text the *response*. A task's *filter* extracts a prediction from the
response, and the task's *metrics*, such as `exact_match`, then grade that prediction. These
functions are used both while a task runs, and when we read the files that `--log_samples` wrote.
"""

import re
import string
from collections.abc import Iterable, Mapping
from numbers import Real

import numpy as np

from lm_eval_uspace.utils.files import Json

TaskVerdicts = Mapping[str, bool | None]
"""A built-in task's verdicts on one answer, each named as in lm-eval's results: `metric,filter`.

A verdict is None if the metric's value is neither 0 nor 1, such as an F1 score of 0.5.
"""
# If a filter returns the whole response, and it has more words than this, we treat it as free text
# and not as a prediction. The limit is arbitrary.
_MOST_PREDICTION_WORDS = 8
# Two options of lm-eval's metric `exact_match`, with the characters that each one removes.
_IGNORED_CHARACTERS = {"ignore_punctuation": string.punctuation, "ignore_numbers": string.digits}


def task_verdicts(
    metrics: Json, filter_name: str, listed: Iterable[str], higher_is_better: Json
) -> TaskVerdicts:
    """Turn the values of a built-in task's metrics on one answer into verdicts.

    Args:
        metrics: The metrics' values by name.
        filter_name: The filter under which they were computed.
        listed: The metrics' names in the order of the task's configuration. The verdicts keep this
            order, because grading uses the first verdict by default. Unlisted metrics come last.
        higher_is_better: Whether a higher value is better, by metric name. If a metric's entry is
            False, as for an error rate, 0 means right. If it is True, None or missing, 1 does.
    """
    names = [name for name in listed if name in metrics]
    names += [name for name in metrics if name not in names]
    verdicts = {}
    for name in names:
        value = metrics[name]
        is_right = None
        is_number = isinstance(value, Real | np.bool_)  # NumPy's bool is not a `Real`.
        if is_number and value in (0, 1):
            good_value = 0 if higher_is_better.get(name) is False else 1
            is_right = bool(value == good_value)
        verdicts[f"{name},{filter_name}"] = is_right
    return verdicts


def as_prediction(filtered: object, response: object) -> str:
    """Return the prediction that a built-in task's filter extracted from a response.

    `filtered` is the filter's output. The result is "" if that is not a string, if the filter found
    nothing, or if the filter returned a long response unchanged.
    """
    text = filtered.strip() if isinstance(filtered, str) else ""
    is_free_text = text == str(response).strip() and len(text.split()) > _MOST_PREDICTION_WORDS
    if is_free_text or text == "[invalid]":  # A filter returns "[invalid]" if it finds nothing.
        return ""
    return text


def task_predictions(
    filtered: object, response: object, filter_name: str, metric_list: Iterable[Json] | None
) -> dict[str, str]:
    """Return a filter's prediction, and its normalised form if the task defines one.

    The metric `exact_match` can be told to ignore parts of a text, so that GSM8K treats `$1,000.`
    and `1000` as equal. A majority vote among several answers to one item must treat them as equal
    too, so it needs the prediction without the ignored parts.

    Args:
        filtered: The filter's output for the response.
        response: The model's text.
        filter_name: The filter that gave `filtered`.
        metric_list: The task's metrics with their options, or None if its configuration has none.

    Returns:
        The prediction under the key `<filter>`. If `exact_match` ignores anything, the key
        `exact_match,<filter>` holds the normalised prediction.
    """
    prediction = as_prediction(filtered, response)
    predictions = {filter_name: prediction}
    for options in metric_list or ():
        # This finds options such as `ignore_case` and `regexes_to_ignore`.
        ignores_something = any(value for name, value in options.items() if "ignore" in name)
        if options.get("metric") == "exact_match" and ignores_something:
            predictions[f"exact_match,{filter_name}"] = _without_ignored_parts(prediction, options)
    return predictions


def _without_ignored_parts(text: str, options: Json) -> str:
    """Normalise a text as lm-eval's `exact_match` does under these options."""
    for pattern in options.get("regexes_to_ignore") or ():
        text = re.sub(pattern, "", text)
    if options.get("ignore_case"):
        text = text.lower()
    for option, ignored in _IGNORED_CHARACTERS.items():
        if options.get(option):
            text = "".join(character for character in text if character not in ignored)
    return text
