"""Read the fields of one sample, which is one line of a log from lm-eval's `--log_samples`.

`logs.py` reads whole files with these functions. lm-eval writes a line for each item and filter.
A *filter* is its step that extracts a prediction from the model's text. The keys used here are:

- `doc`: the data set's row.
- `arguments`: the item's requests to the model. A generated answer has one request, which is
  `(prompt, generation settings)`. Multiple choice has `(context, option)` for each option. The
  *context* is lm-eval's name for the prompt that the option continues.
- `resps`: a list of responses for each request. The list has one entry, unless the task sets
  `repeats`. A response is a text, or `[log-likelihood, is_greedy]` for an option.
- `metrics`: the names of the task's metrics. Older logs lack this key.
- one key for each of the task's metrics, such as `exact_match`.
"""

import re
from typing import Any

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest

# Matches the name of a field that holds an id: "id", "idx", "ind" or "index", either alone or after
# a prefix as in "question_id", "qid", "uuid" and "guid".
_ID_FIELD = re.compile(r"(.*_|q|uu|gu)?(id|idx|ind|index)", re.IGNORECASE)
# In a log without the key `metrics`, every key other than these is one of the task's metrics.
_NOT_METRICS = {
    "doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "doc_hash",
    "prompt_hash", "target_hash",
}  # fmt: skip
# How many hex digits of a question's hash are kept.
_HASH_DIGITS = 24


def metric_values(sample: Json) -> Json:
    """Return the values of the task's metrics on a sample, by name."""
    names = sample.get("metrics")
    if not names:  # Older logs do not list their metrics.
        names = [key for key in sample if key not in _NOT_METRICS]
    return {name: sample[name] for name in names}


def question_id(sample: Json) -> str | None:
    """Return the field `question_id` of a sample's data set row, or None if the row lacks it."""
    doc = sample.get("doc")
    if isinstance(doc, dict) and "question_id" in doc:
        return str(doc["question_id"])
    return None


def question_hash(sample: Json, task_config: Json) -> str:
    """Return a hash by which the same question can be recognised in another log.

    Normally the requests are hashed. But a few-shot prompt may have different examples in each log,
    so for a few-shot task the data set's row is hashed instead. The row's id fields are left out,
    so that a question gets the same hash even if its id differs.
    """
    doc = sample.get("doc")
    if task_config.get("num_fewshot") and isinstance(doc, dict):
        content = {key: value for key, value in doc.items() if not _ID_FIELD.fullmatch(key)}
    else:
        content = sample["arguments"]
    return digest(content)[:_HASH_DIGITS]


def first_request(sample: Json) -> list[Any]:
    """Return the arguments of a sample's first request."""
    arguments = sample["arguments"]
    # Older logs have [[prompt, settings], ...]. Newer logs have the same values in dictionaries:
    # {"gen_args_0": {"arg_0": prompt, "arg_1": settings}, ...}.
    if isinstance(arguments, dict):
        return list(arguments["gen_args_0"].values())
    return arguments[0]


def response_summary(sample: Json, delimiter: str) -> int | Json:
    """Return the few facts about the model's response that scores are computed from.

    Args:
        sample: The sample.
        delimiter: The text that the task puts between the context and an option, usually a space.

    Returns:
        For a generated answer, the first response's length in characters. For multiple choice, a
        dictionary with the `logprobs` of all requests, the number of `options`, and their `texts`.
        `texts` is None if the options are part of the contexts.

    Raises:
        UspaceError: If the sample is neither a generated answer nor multiple choice. The caller
            puts the file's name before the message.
    """
    first_responses = [responses[0] for responses in sample["resps"]]
    requests = sample["arguments"]
    if isinstance(requests, dict):  # A newer log, as described in `first_request`.
        requests = [list(request.values()) for request in requests.values()]

    are_likelihoods = all(isinstance(response, list) for response in first_responses)
    if len(first_responses) > 1 and are_likelihoods:  # A choice needs at least two options.
        n_options = len(first_responses)
        if "acc_mutual_info" in sample:
            # This metric adds a second half of requests, with the same options but no question.
            n_options //= 2
        option_requests = requests[:n_options]
        # Each of these requests is `(context, option)`.
        option_texts = [request[1].removeprefix(delimiter) for request in option_requests]
        contexts = {request[0] for request in option_requests}
        return {
            "logprobs": [float(response[0]) for response in first_responses],
            "options": n_options,
            # A task such as WinoGrande puts each option into the context, and scores the same
            # ending after each. `option_texts` then holds only that ending, so it is not stored.
            "texts": option_texts if len(contexts) == 1 else None,
        }

    is_one_text = len(first_responses) == 1 and isinstance(first_responses[0], str)
    # lm-eval logs numbers as strings, so the response to a request for a perplexity looks like a
    # text too. But that request has only one argument, whereas a request to generate has two.
    is_perplexity = is_one_text and len(requests[0]) < 2
    if not is_one_text or is_perplexity:
        raise UspaceError(
            "its items hold neither one generated answer nor a choice among options, so there is "
            "nothing to score. Tasks that measure perplexity are like this."
        )
    return len(first_responses[0])
