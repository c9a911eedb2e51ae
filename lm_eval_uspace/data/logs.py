"""Find and read the logs of lm-eval's `--log_samples`, for any model and any built-in task.

One lm-eval command writes `results_<date>.json`, and `samples_<task>_<date>.jsonl` for each task.
The report and `uspace import` find such files with `find_log_files`, and read them with
`read_logs`.

A samples file has a line for each item and filter. A *filter* is lm-eval's step that extracts a
prediction from the model's text. `log_samples.py` reads the fields of one line.

A *request* is one call to the model. A generated answer takes one request, and multiple choice
takes one for each option. A line's field `resps` holds a list of *responses* for each request. That
list has one entry, unless the task's setting `repeats` asks for several samples.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval_uspace.data import log_samples
from lm_eval_uspace.data.task_results import TaskVerdicts, task_predictions, task_verdicts
from lm_eval_uspace.data.user_files import READ_ERRORS, open_bytes
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.spool import Spool, Spooled

_MOST_REASONS_IN_ERROR = 5
# The date in a file's name: 2026-01-21T03-44-18.458309.
_DATE = r"(?P<date>\d{4}-\d\d-\d\dT[\d.-]+?)"
# samples_gsm8k_<date>.jsonl. The date may be missing, and the file may be gzipped.
_SAMPLES_FILE = re.compile(rf"samples_(?P<task>.+?)(?:_{_DATE})?\.jsonl(?:\.gz)?")
# results_<date>.json. With `--output_path NAME.json`, lm-eval writes NAME_<date>.json instead.
_RESULTS_FILE = re.compile(rf".*_{_DATE}\.json(?:\.gz)?")


class LoggedTexts(NamedTuple):
    """The large parts of a logged item, which only `uspace import` needs."""

    prompt: Any
    gen_kwargs: Any
    answers: list[Any]
    """The responses to the item's first request. There are several if the task has `repeats`."""
    target: str
    """The item's gold."""
    doc: Any
    """The data set's row."""

    @classmethod
    def from_sample(cls, sample: Json) -> "LoggedTexts":
        """Copy the texts out of one line of a log."""
        # A request is a list of arguments. To generate, these are the prompt and its settings.
        prompt, gen_kwargs = log_samples.first_request(sample)[:2]
        target = str(sample.get("target", ""))
        return cls(prompt, gen_kwargs, sample["resps"][0], target, doc=sample.get("doc"))


@dataclass
class LoggedItem:
    """One item of a log: its question, the model's response and the task's verdicts."""

    line: int
    """The number of the first line in the file that is about this item."""
    question_id: str | None
    """The data set's own id, if it has one."""
    verdicts: dict[str, bool | None] = field(default_factory=dict)
    """The verdicts by "metric,filter". A verdict is None if the metric is neither 0 nor 1."""
    predictions: dict[str, str] = field(default_factory=dict)
    """The prediction of each filter, by the filter's name."""
    question: str = ""
    """A hash of the question, or "" if the log was read without responses."""
    response: int | Json = 0
    """A summary of the response, or 0 if the log was read without responses.

    A generated answer is summarised by its length in characters. Multiple choice is summarised by
    a dictionary with the options and their log-likelihoods.
    """
    n_responses: int = 1
    """How many responses the item's first request has."""
    texts: Spooled[LoggedTexts] | None = None
    """A handle on its texts in a `Spool` (a temporary file), if the log was read with one."""

    def read_texts(self) -> LoggedTexts:
        """Return the texts of an item that was read with a spool."""
        assert self.texts
        return self.texts.read()


@dataclass
class SampleLog:
    """The content of one samples file, which holds one model's answers to one task."""

    path: Path
    task: str
    date: str
    """The date in the file's name, or ""."""
    results: Json
    """The results file of the same command. Empty if it is not there."""
    items: dict[str, LoggedItem] = field(default_factory=dict)
    """The items by lm-eval's `doc_id`."""

    @property
    def metrics(self) -> list[TaskVerdicts]:
        """The verdicts that the task's metrics gave, with one dictionary for each item.

        An example is `[{"exact_match,strict-match": True}, ...]`.
        """
        return [item.verdicts for item in self.items.values()]

    @property
    def task_config(self) -> Json:
        """The task's configuration, or an empty dictionary if the results file is missing."""
        return self.results.get("configs", {}).get(self.task, {})

    @property
    def repeats(self) -> int:
        """How many answers each item has. This is 1 for multiple choice, which draws no samples.

        The smallest count among the items is taken. When lm-eval runs on several processes, it
        may repeat an item to give all of them equal work, and that item then has extra responses.
        """
        items = list(self.items.values())
        # Checking one item is enough, because `read_log` refuses a log that mixes generated answers
        # with multiple choice.
        is_generated = isinstance(items[0].response, int)  # Multiple choice has a dictionary.
        return min(item.n_responses for item in items) if is_generated else 1

    def verdicts_from_metrics(self, metrics: Json, filter_name: str) -> TaskVerdicts:
        """Turn the values of the task's metrics on one answer, under one filter, into verdicts."""
        metric_order = [entry["metric"] for entry in self.task_config.get("metric_list") or ()]
        higher_is_better = self.results.get("higher_is_better", {}).get(self.task, {})
        return task_verdicts(metrics, filter_name, metric_order, higher_is_better)

    @property
    def model(self) -> str:
        """The model's name, from the results file or else from the folder's name."""
        model_name = self.results.get("model_name")
        if model_name:
            return str(model_name)
        # lm-eval names the folder after the model, with "__" for each slash.
        return self.path.resolve().parent.name.replace("__", "/")

    @property
    def setup_hash(self) -> str:
        """A hash of how the model was asked.

        An evaluation may be made in *parts*, by several commands that each answer different items.
        All parts must get the same hash, so the model arguments `run_dir` and `shard` are ignored.
        The task's `metadata` is ignored too, because lm-eval copies the model arguments into it.
        """
        task_config = dict(self.task_config, metadata=None)
        model_args = self.results.get("config", {}).get("model_args")
        if isinstance(model_args, dict):
            model_args = dict(model_args, run_dir=None, shard=None)
        prompting = [self.results.get("system_instruction"), self.results.get("chat_template")]
        return digest([task_config, model_args, prompting])

    @property
    def seed(self) -> str:
        """The seed that the answers were sampled with, or "" if it is not known."""
        seed = self.results.get("config", {}).get("torch_seed")
        return "" if seed is None else str(seed)


def find_log_files(path: Path) -> list[Path]:
    """Return the samples files for a path, or an empty list if the path is not an lm-eval log.

    A folder gives all samples files below it, with or without a date in their names. A results file
    gives the samples files that the same command wrote. A dated samples file gives itself.
    """
    if path.is_dir():
        files = path.rglob("samples_*")
        return sorted(file for file in files if _SAMPLES_FILE.fullmatch(file.name))

    results_name = _RESULTS_FILE.fullmatch(path.name)
    if results_name:
        samples_files = sorted(path.parent.glob(f"samples_*_{results_name['date']}.jsonl*"))
        # Other tools also write dated JSON files, so raise only if the name is lm-eval's default.
        if not samples_files and path.name.startswith("results_"):
            raise UspaceError(f"{path} holds only averages. Run lm_eval with --log_samples too.")
        return samples_files

    # Unlike a folder, a single file may be meant as a score table, and a user could name such a
    # table samples_*.jsonl. So a single file counts as a log only if its name has a date.
    samples_name = _SAMPLES_FILE.fullmatch(path.name)
    return [path] if samples_name and samples_name["date"] else []


def refuse_unsupported_log(path: Path, first: Json, formats: str) -> None:
    """Raise a helpful error if a file is a kind of evaluation log that we do not read.

    Args:
        path: The file.
        first: The file's first JSON object, whose keys show which tool wrote it.
        formats: A sentence on the formats that are read, to end the message.
    """
    keys = set(first)
    if keys.issuperset({"eval", "version"}):
        raise UspaceError(f"{path} is a log of inspect_ai, which is not read. {formats}")
    if keys.issuperset({"doc_id", "resps"}) or keys.issuperset({"results", "config"}):
        raise UspaceError(
            f"{path} is not read, because an early version of lm-eval wrote it or because it has "
            f"been renamed. {formats}"
        )


def read_logs(files: list[Path], notes: list[str], spool: Spool | None = None) -> list[SampleLog]:
    """Read samples files, and keep the latest evaluation of each model, task and seed.

    Args:
        files: The samples files.
        notes: A list to which a sentence is appended for each file that is left out.
        spool: A temporary file in which to keep each item's large texts, or None to drop them.

    Raises:
        UspaceError: If none of the files can be used.
    """
    logs = []
    reasons = []
    distinct_files = dict.fromkeys(file.resolve() for file in files)
    for file in distinct_files:
        try:
            logs.append(read_log(file, spool=spool))
        except UspaceError as error:
            reasons.append(f"{file} is left out: {error}")
    if reasons and not logs:
        raise UspaceError(" ".join(reasons[:_MOST_REASONS_IN_ERROR]))
    notes.extend(reasons)

    latest_logs = []
    for group in group_by(logs, lambda log: (log.model, log.task, log.seed)).values():
        latest_logs.extend(_parts_of_latest_evaluation(group, notes))
    return latest_logs


def _parts_of_latest_evaluation(logs: list[SampleLog], notes: list[str]) -> list[SampleLog]:
    """Return the logs that make up the latest evaluation, which may have several parts.

    The latest log is always a part. An earlier log is a part too if it has the same `setup_hash`
    and shares no item with the later parts. A note is added for each log that is left out.
    """
    *earlier_logs, latest = sorted(logs, key=lambda log: log.date)
    parts = [latest]
    for log in reversed(earlier_logs):
        has_only_new_items = all(log.items.keys().isdisjoint(part.items) for part in parts)
        if log.setup_hash == latest.setup_hash and has_only_new_items:
            parts.append(log)
        else:
            notes.append(
                f"{log.path} is left out because {latest.path.name} is newer. To report on the "
                "older log, pass it alone."
            )
    return parts


def read_log(file: Path, *, with_responses: bool = True, spool: Spool | None = None) -> SampleLog:
    """Read one samples file, together with its results file if that is there.

    Args:
        file: A path from `find_log_files`.
        with_responses: Whether to fill in each item's `response`, `n_responses`, `question` and
            `predictions`. If False, `n_responses` stays 1, so the log seems to have no `repeats`.
        spool: A temporary file for each item's `texts`, or None to drop the texts. A log with
            `repeats` is refused without a spool, because grading each sample needs the texts.

    Raises:
        UspaceError: If the file cannot be used. The message calls the file "it", so the caller
            must name the file.
    """
    file_name = _SAMPLES_FILE.fullmatch(file.name)
    assert file_name
    if file_name["task"].startswith("uspace_"):
        raise UspaceError(
            "it is the log of a uspace task. Pass that task's run folder, which gives the whole "
            "report."
        )

    lines_per_item: Counter[str] = Counter()
    line_number = 0
    try:
        results = _read_results(file, file_name["date"])
        log = SampleLog(file, file_name["task"], date=file_name["date"] or "", results=results)
        config = log.task_config
        task_filters = [entry["name"] for entry in config.get("filter_list") or ()]
        with open_bytes(file) as lines:
            for line_number, line in enumerate(lines, start=1):
                if not line.strip():
                    continue
                sample = json.loads(line)
                doc_id = str(sample["doc_id"])
                if doc_id not in log.items:
                    log.items[doc_id] = LoggedItem(line_number, log_samples.question_id(sample))
                item = log.items[doc_id]

                filter_name = _filter_name(sample, task_filters, lines_per_item[doc_id])
                lines_per_item[doc_id] += 1
                metrics = log_samples.metric_values(sample)
                item.verdicts.update(log.verdicts_from_metrics(metrics, filter_name))
                if spool and not item.texts:  # All lines about one item have the same texts.
                    item.texts = spool.put(LoggedTexts.from_sample(sample))
                if with_responses:
                    _keep_response(item, sample, filter_name, config)
    except UspaceError:  # It is a ValueError, so the next clause would replace its message.
        raise
    except (*READ_ERRORS, ValueError, LookupError, TypeError, AttributeError) as error:
        where = f"line {line_number}" if line_number > 0 else "it or its results file"
        raise UspaceError(
            f"{where} is not as lm-eval writes it ({error!r:.100}). If a file was damaged in "
            "transfer, copy it again from lm-eval's output folder."
        ) from error

    if not log.items:
        raise UspaceError("it is empty.")
    response_types = {type(item.response) for item in log.items.values()}  # int or dict.
    if len(response_types) > 1:
        raise UspaceError("it mixes generated answers and multiple choice.")
    if log.repeats > 1 and not spool:
        raise UspaceError(
            "it has repeats, with one verdict for all samples of an item. `uspace import` grades "
            "each sample: run that, and report on the folder that it makes."
        )
    return log


def _filter_name(sample: Json, task_filters: list[str], earlier_lines: int) -> str:
    """Return the name of the filter that a line is about.

    Older logs do not name the filter, but list an item's lines in the order of the task's filters.
    So `earlier_lines`, the number of earlier lines about the same item, is the filter's index.
    """
    if sample.get("filter"):
        return sample["filter"]
    names = task_filters if task_filters else ["none"]  # lm-eval calls its default filter "none".
    if earlier_lines < len(names):
        return names[earlier_lines]
    # The name is unknown, as when the results file is missing. So make one up, such as "filter2".
    return f"filter{earlier_lines + 1}"


def _keep_response(item: LoggedItem, sample: Json, filter_name: str, task_config: Json) -> None:
    """Fill in an item's `response`, `n_responses` and `question`, and one filter's prediction."""
    delimiter = task_config.get("target_delimiter", " ")
    item.response = log_samples.response_summary(sample, delimiter)
    first_request_responses = sample["resps"][0]
    item.n_responses = len(first_request_responses)
    item.question = log_samples.question_hash(sample, task_config)
    # `filtered_resps` has the filter's output for each request. A generated answer has only one
    # request. For multiple choice the output is not a text, which gives an empty prediction.
    filtered_responses = sample.get("filtered_resps") or ()
    first_filtered = next(iter(filtered_responses), None)
    response = first_request_responses[0]
    metric_list = task_config.get("metric_list")
    item.predictions |= task_predictions(first_filtered, response, filter_name, metric_list)


def _read_results(samples_file: Path, date: str | None) -> Json:
    """Return the results file with the same date in the same folder, or {} if there is none."""
    if date is None:  # The samples file's name has no date.
        return {}
    # "[!.]" skips hidden files, such as the "._" copies that macOS leaves.
    for path in sorted(samples_file.parent.glob(f"[!.]*_{date}.json*")):
        if _RESULTS_FILE.fullmatch(path.name):
            with open_bytes(path) as file:
                return dict(json.load(file))
    return {}
