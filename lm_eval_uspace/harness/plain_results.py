"""Rewrite our tasks' part of lm-eval's results as plain values, which any tracker can log.

lm-eval usually averages one number per answer, but an AUROC cannot be computed as such an average.
Our tasks therefore have one filter per score. For each answer, that filter gives lm-eval the tuple
(is wrong, score, length, question). The tasks also declare standard errors as extra metrics, such
as `auroc_stderr` (see `metrics.py`).

lm-eval would log those tuples unchanged, and would log every answer once for each filter. So our
model calls `make_results_plain` at the end of an evaluation, before anything is saved or sent to an
experiment tracker such as Weights & Biases.

A *sample* is lm-eval's log entry for one answer under one filter. It is a dict with a key for each
metric's value, and with the list of those metrics' names under the key "metrics".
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
        # Keys have the form "METRIC,FILTER", so such a key is "auroc_stderr_stderr,ulens".
        unwanted_keys = [key for key in metrics if "_stderr_stderr," in key]
        for key in unwanted_keys:
            del metrics[key]

        samples = results.get("samples", {}).get(task_name)
        # With `--predict_only`, lm-eval logs only the texts and a dummy metric called "bypass".
        if not samples or "bypass" in samples[0]:
            continue
        by_item = group_by(samples, lambda sample: sample["doc_id"])
        plain_samples = [_merge_filters(item_samples) for item_samples in by_item.values()]
        # A tracker expects every sample to have every metric that the task's config lists. So the
        # config and all samples get the same list of names, and a missing value becomes None.
        all_names = [name for sample in plain_samples for name in sample["metrics"]]
        names = list(dict.fromkeys(all_names))  # Without repeats, in the same order.
        for sample in plain_samples:
            for name in names:
                sample.setdefault(name, None)
            sample["metrics"] = list(names)
        results["samples"][task_name] = plain_samples
        results["configs"][task_name]["metric_list"] = [{"metric": name} for name in names]


def _merge_filters(samples: list[Json]) -> Json:
    """Merge all samples of one answer into one sample, with its status and each score by name."""
    by_filter = {sample["filter"]: sample for sample in samples}
    # `ANSWERS_FILTER` gives the accuracy and the status. Every other filter is named after a score.
    answers_sample = by_filter.pop(ANSWERS_FILTER)
    # That sample has a flag for each status, such as `truncated`, and exactly one flag is True.
    (status,) = [name for name in ALL_STATUSES if answers_sample.get(name)]
    values: Json = {"status": status}
    # `SHARES` names the true-or-false metrics, such as `acc` and `truncated`.
    values |= {name: answers_sample[name] for name in SHARES if name in answers_sample}
    for score_name, sample in by_filter.items():
        # All `RANKING_METRICS`, such as `auroc`, hold the same tuple, so any one of them will do.
        _wrong, value, _length, _question = sample[RANKING_METRICS[0]]
        values[score_name] = value

    # `resps` has the form [[response]]. Our response is a subclass of `str` with a reference to the
    # whole run. Convert it to a plain `str`, so that a tracker copies only the text.
    text = str(answers_sample["resps"][0][0])
    # Keep lm-eval's own fields, such as `doc` and `target`, and drop the filter's raw values.
    base_fields = {k: v for k, v in answers_sample.items() if k not in answers_sample["metrics"]}
    texts = {"resps": [[text]], "filtered_resps": [text]}
    return base_fields | texts | {"metrics": list(values)} | values
