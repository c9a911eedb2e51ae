"""What lm-eval's --log_samples leaves, for any model: samples_<task>_<date>.jsonl."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from lm_eval_uspace.data.user_files import READ_ERRORS, open_bytes
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by

TaskVerdicts = Mapping[str, bool | None]
"""A stock task's verdicts on one answer, each named as in lm-eval's results: `metric,filter`.

None stands for a metric that is there, but is not 0 or 1.
"""
_MOST_WORDS = 8
_AN_ID = re.compile(r"(.*_|q|uu|gu)?(id|idx|ind|index)", re.IGNORECASE)
_DATE = r"(?P<date>\d{4}-\d\d-\d\dT[\d.-]+?)"
_SAMPLES = re.compile(rf"samples_(?P<task>.+?)(?:_{_DATE})?\.jsonl(?:\.gz)?")
_RESULTS = re.compile(rf".*_{_DATE}\.json(?:\.gz)?")
# All other keys of a sample are metrics, where it does not list them as newer logs do.
_NOT_METRICS = {
    "doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "doc_hash",
    "prompt_hash", "target_hash",
}  # fmt: skip


def task_verdicts(
    metrics: Json, filter_name: str, listed: Iterable[str], higher_is_better: Json
) -> TaskVerdicts:
    """In the task's own order, `listed`, since its first metric decides. lm-eval has another."""
    verdicts = {}
    for name in dict.fromkeys([*(name for name in listed if name in metrics), *metrics]):
        is_binary = isinstance(value := metrics[name], Real | np.bool_) and value in (0, 1)
        is_right = bool(value) != (higher_is_better.get(name) is False) if is_binary else None
        verdicts[f"{name},{filter_name}"] = is_right
    return verdicts


def as_prediction(filtered: object, response: object) -> str:
    """A stock task's filtered response. Empty if no filter found one, or if it is free text."""
    text = filtered.strip() if isinstance(filtered, str) else ""
    is_free = text == str(response).strip() and len(text.split()) > _MOST_WORDS
    return "" if is_free or text == "[invalid]" else text


@dataclass
class LoggedItem:
    """What one item was asked, what it answered, and what its task made of that."""

    line: int
    question_id: str | None
    """The data set's own, where it has one."""
    verdicts: dict[str, bool | None] = field(default_factory=dict)
    predictions: dict[str, str] = field(default_factory=dict)
    """By filter."""
    question: str = ""
    """A hash of what was asked."""
    response: int | Json = 0
    """The answer's length in characters, or the options as a run folder has them."""
    prompt: Any = None
    gen_kwargs: Any = None
    answer: Any = None
    target: str = ""

    def keep_texts(self, sample: Json) -> None:
        arguments = sample["arguments"]
        first = [*arguments["gen_args_0"].values()] if isinstance(arguments, dict) else arguments[0]
        self.prompt, self.gen_kwargs = first[:2]
        self.answer, self.target = sample["resps"][0][0], str(sample.get("target", ""))


@dataclass
class SampleLog:
    """One task's samples. Their texts are large, and kept only on request."""

    path: Path
    task: str
    date: str
    results: Json
    """The results file of the same command. Empty if it is not there."""
    items: dict[str, LoggedItem] = field(default_factory=dict)

    @property
    def metrics(self) -> list[TaskVerdicts]:
        return [item.verdicts for item in self.items.values()]

    @property
    def model(self) -> str:
        """lm-eval names the folder after the model."""
        return str(
            self.results.get("model_name") or self.path.resolve().parent.name.replace("__", "/")
        )

    @property
    def setup(self) -> str:
        """A hash of how the model was asked, which the parts of one run share."""
        task = dict(self.results.get("configs", {}).get(self.task, {}), metadata=None)
        args = self.results.get("config", {}).get("model_args")
        args = dict(args, run_dir=None, shard=None) if isinstance(args, dict) else args
        prompting = [self.results.get(name) for name in ("system_instruction", "chat_template")]
        return digest([task, args, prompting])

    @property
    def seed(self) -> str:
        seed = self.results.get("config", {}).get("torch_seed")
        return "" if seed is None else str(seed)


def log_files(path: Path) -> list[Path]:
    """The samples at or below `path`, or those that belong to a results file."""
    if path.is_dir():
        return sorted(file for file in path.rglob("samples_*") if _SAMPLES.fullmatch(file.name))
    if results := _RESULTS.fullmatch(path.name):
        if not (
            found := sorted(path.parent.glob(f"samples_*_{results['date']}.jsonl*"))
        ) and path.name.startswith("results_"):
            raise UspaceError(f"{path} holds only averages. Run lm_eval with --log_samples too.")
        return found
    # A table of scores may have such a name too, but then no date.
    named = _SAMPLES.fullmatch(path.name)
    return [path] if named and named["date"] else []


def refuse_other_logs(path: Path, first: Json, formats: str) -> None:
    """From a file's first JSON object, name the tools whose logs look like ours but are not."""
    if {"eval", "version"} <= first.keys():
        raise UspaceError(f"{path} is a log of inspect_ai, which is not read. {formats}")
    if {"doc_id", "resps"} <= first.keys() or {"results", "config"} <= first.keys():
        raise UspaceError(
            f"{path} is of an early lm-eval, or has been renamed, and so is not read. {formats}"
        )


def read_logs(files: list[Path], notes: list[str], *, with_texts: bool = False) -> list[SampleLog]:
    """Each file that cannot be used gets a note.

    Of several runs of a task the latest is taken, with those that hold other items of the same run.
    """
    logs, reasons = [], []
    for file in dict.fromkeys(file.resolve() for file in files):
        try:
            logs.append(read_log(file, with_texts=with_texts))
        except UspaceError as error:
            reasons.append(f"{file} is left out: {error}")
    if reasons and not logs:
        raise UspaceError(" ".join(reasons[:5]))
    notes += reasons
    latest = []
    for same in group_by(logs, lambda log: (log.model, log.task, log.seed)).values():
        *earlier, last = sorted(same, key=lambda log: log.date)
        parts = [last]
        for log in reversed(earlier):
            if log.setup == last.setup and all(log.items.keys().isdisjoint(p.items) for p in parts):
                parts.append(log)
            else:
                left_out = f"{log.path} is left out for the later {last.path.name}."
                notes.append(f"{left_out} Name it alone to see it.")
        latest += parts
    return latest


def read_log(file: Path, *, with_responses: bool = True, with_texts: bool = False) -> SampleLog:
    """Read one samples file. An error says what is wrong with "it", for the caller to name."""
    named = _SAMPLES.fullmatch(file.name)
    assert named
    if named["task"].startswith("uspace_"):
        raise UspaceError("it is of one of our own tasks, whose run folder gives the whole report.")
    seen, line = Counter[str](), 0
    try:
        log = SampleLog(file, named["task"], named["date"] or "", _results(file, named["date"]))
        config = log.results.get("configs", {}).get(log.task, {})
        filters = [one["name"] for one in config.get("filter_list") or ()] or ["none"]
        with open_bytes(file) as lines:
            for line, text in enumerate(lines, 1):
                if not text.strip():
                    continue
                sample = json.loads(text)
                seen[id_ := str(sample["doc_id"])] += 1
                item = log.items.setdefault(id_, LoggedItem(line, _question_id(sample)))
                # Older logs have a row for each filter, in the task's order but unnamed.
                name = sample.get("filter") or [*filters[seen[id_] - 1 :], f"filter{seen[id_]}"][0]
                item.verdicts |= _verdicts(sample, name, log, config)
                if with_texts:
                    item.keep_texts(sample)
                if with_responses:
                    item.response = _response(sample, config.get("target_delimiter", " "))
                    item.question = _question(sample, config)
                    filtered = next(iter(sample.get("filtered_resps") or ()), None)
                    item.predictions[name] = as_prediction(filtered, sample["resps"][0][0])
    except UspaceError:
        raise
    except (*READ_ERRORS, ValueError, LookupError, TypeError, AttributeError) as error:
        where = f"line {line}" if line else "it or its results file"
        raise UspaceError(
            f"{where} is not as lm-eval writes it ({error!r:.100}). Copy it again."
        ) from error
    if not seen:
        raise UspaceError("it is empty.")
    if len({type(item.response) for item in log.items.values()}) > 1:
        raise UspaceError("it mixes generated answers and multiple choice.")
    return log


def _question(sample: Json, config: Json) -> str:
    """A few-shot prompt has other examples each time, so its document must tell, without ids."""
    if not (config.get("num_fewshot") and isinstance(sample.get("doc"), dict)):
        return digest(sample["arguments"])[:24]
    return digest({k: v for k, v in sample["doc"].items() if not _AN_ID.fullmatch(k)})[:24]


def _question_id(sample: Json) -> str | None:
    doc = sample.get("doc")
    return str(doc["question_id"]) if isinstance(doc, dict) and "question_id" in doc else None


def _verdicts(sample: Json, filter_name: str, log: SampleLog, config: Json) -> TaskVerdicts:
    names = sample.get("metrics") or [key for key in sample if key not in _NOT_METRICS]
    listed = [one["metric"] for one in config.get("metric_list") or ()]
    directions = log.results.get("higher_is_better", {}).get(log.task, {})
    return task_verdicts({name: sample[name] for name in names}, filter_name, listed, directions)


def _response(sample: Json, delimiter: str) -> int | Json:
    firsts, arguments = [responses[0] for responses in sample["resps"]], sample["arguments"]
    is_named = isinstance(arguments, dict)
    requests = [[*one.values()] for one in arguments.values()] if is_named else arguments
    if len(firsts) > 1 and all(isinstance(first, list) for first in firsts):
        # acc_mutual_info asks for each option once more, without the question.
        count = len(firsts) // 2 if "acc_mutual_info" in sample else len(firsts)
        texts = [request[1].removeprefix(delimiter) for request in requests[:count]]
        # Where the options differ in their context, as in WinoGrande, the log does not show them.
        is_shown = len({request[0] for request in requests[:count]}) == 1
        logprobs = [float(one[0]) for one in firsts]
        return {"logprobs": logprobs, "options": count, "texts": texts if is_shown else None}
    is_generated = len(firsts) == 1 and isinstance(firsts[0], str)
    if not is_generated or len(requests[0]) < 2:
        raise UspaceError(
            "it has no single answer and no choice for each item, as with perplexity."
        )
    # Several processes repeat their last request once, which is no second answer.
    if len(sample["resps"][0]) > 2:
        raise UspaceError("it has repeats, but a score belongs to one answer.")
    return len(firsts[0])


def _results(samples: Path, date: str | None) -> Json:
    for path in sorted(samples.parent.glob(f"[!.]*_{date}.json*")):
        if _RESULTS.fullmatch(path.name):
            with open_bytes(path) as file:
                return dict(json.load(file))
    return {}
