"""Rewrite our tasks' part of lm-eval's results as plain values, which any tracker can log.

An AUROC is no mean over answers, so our filters hand lm-eval a tuple for each answer, and ask for
standard errors as if they were metrics (`metrics.py`). lm-eval would log all that as it is, once
for each filter. Our model calls `make_results_plain` at the end of an evaluation, before anything
is saved or sent to a tracker such as Weights & Biases.
"""

from collections.abc import Iterable

from lm_eval_uspace.analysis.columns import ALL_STATUSES
from lm_eval_uspace.harness.metrics import ANSWERS_FILTER, RANKING_METRICS, SHARES
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.grouping import group_by


def make_results_plain(results: Json, task_names: Iterable[str]) -> None:
    """Change these tasks' results and logged samples in place."""
    for task_name in task_names:
        metrics = results["results"].get(task_name, {})
        # lm-eval gives every metric a standard error, even one that is a standard error itself.
        for key in [key for key in metrics if "_stderr_stderr," in key]:
            del metrics[key]

        samples = results.get("samples", {}).get(task_name)
        if not samples or "bypass" in samples[0]:  # `--predict_only` logs only the texts.
            continue
        by_item = group_by(samples, lambda sample: sample["doc_id"])
        plain_samples = [_merge_filters(item_samples) for item_samples in by_item.values()]
        # Trackers make a column of each metric that the config lists, and look in every sample.
        names: dict[str, None] = {}  # A set that keeps its order.
        for sample in plain_samples:
            names.update(dict.fromkeys(sample["metrics"]))
        results["samples"][task_name] = [
            # Give every sample every name, with None for a value that it lacks.
            sample | {name: sample.get(name) for name in names} | {"metrics": list(names)}
            for sample in plain_samples
        ]
        results["configs"][task_name]["metric_list"] = [{"metric": name} for name in names]


def _merge_filters(samples: list[Json]) -> Json:
    """Merge the log entries of one answer into one, with its status and each score by name.

    lm-eval logs an entry, which it calls a sample, for each answer under each filter.
    """
    by_filter = {sample["filter"]: sample for sample in samples}
    answers_sample = by_filter.pop(ANSWERS_FILTER)
    # The entry has True or False under each status's name, and exactly one is True.
    (status,) = [name for name in ALL_STATUSES if answers_sample.get(name)]
    values: Json = {"status": status}
    values |= {name: answers_sample[name] for name in SHARES if name in answers_sample}
    for score_name, sample in by_filter.items():
        # A score's filter gives the same tuple under every metric, so any of them will do.
        _wrong, value, _length, _question = sample[RANKING_METRICS[0]]
        values[score_name] = value

    # `resps` has one request with one response. That is a subclass of `str` whose attributes lead
    # to the whole run, which trackers would copy. `str` leaves only the text.
    text = str(answers_sample["resps"][0][0])
    # Keep lm-eval's own fields, such as `doc` and `target`, and drop the filter's raw values.
    base_fields = {k: v for k, v in answers_sample.items() if k not in answers_sample["metrics"]}
    texts = {"resps": [[text]], "filtered_resps": [text]}
    return base_fields | texts | {"metrics": list(values)} | values
