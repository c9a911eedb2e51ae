"""What lm-eval's --log_samples leaves, for any model: samples_<task>_<date>.jsonl."""

import gzip
import json
import re
import shlex
import zlib
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from lm_eval_uspace.analysis.scored import ScoredCell, grouped
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.grading.outcome import UNGRADED
from lm_eval_uspace.grading.task_verdicts import NO_VERDICT, as_verdict, choose_name, usable_names
from lm_eval_uspace.scores.choices import choice_outcome

_DATE = r"(?P<date>\d{4}-\d\d-\d\dT[\d.-]+?)"
_SAMPLES = re.compile(rf"samples_(?P<task>.+?)(?:_{_DATE})?\.jsonl(?:\.gz)?")
_RESULTS = re.compile(rf".*_{_DATE}\.json(?:\.gz)?")
# All other keys of a sample are metrics, where it does not list them as newer logs do.
_NOT_METRICS = {
    "doc_id",
    "doc",
    "target",
    "arguments",
    "resps",
    "filtered_resps",
    "filter",
    "doc_hash",
    "prompt_hash",
    "target_hash",
}


class Logged(NamedTuple):
    """What one item was asked, and what it answered."""

    line: int
    prompt: Any
    gen_kwargs: Any
    response: Any
    target: str

    @classmethod
    def of(cls, sample: Json, line: int) -> "Logged":
        arguments = sample["arguments"]
        first = [*arguments["gen_args_0"].values()] if isinstance(arguments, dict) else arguments[0]
        return cls(line, first[0], first[1], sample["resps"][0][0], str(sample.get("target", "")))


@dataclass
class Log:
    """One task's samples. Their texts are large, and kept only on request."""

    path: Path
    task: str
    date: str
    results: Json
    """The results file of the same command. Empty if it is not there."""
    outcomes: dict[str, tuple[str | None, dict[str, float]]] = field(default_factory=dict)
    verdicts: dict[str, dict[str, bool | None]] = field(default_factory=lambda: defaultdict(dict))
    texts: dict[str, Logged] = field(default_factory=dict)

    @property
    def model(self) -> str:
        """lm-eval names the folder after the model."""
        return str(
            self.results.get("model_name") or self.path.resolve().parent.name.replace("__", "/")
        )

    @property
    def seed(self) -> str:
        seed = self.results.get("config", {}).get("torch_seed")
        return "" if seed is None else str(seed)

    @property
    def names(self) -> list[str]:
        return usable_names([*self.verdicts.values()])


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


def read_logs(files: list[Path], notes: list[str], *, with_texts: bool = False) -> list[Log]:
    """Each file that cannot be used gets a note. Of several runs of a task the latest is taken."""
    logs, reasons = [], []
    for file in dict.fromkeys(file.resolve() for file in files):
        try:
            logs.append(_read(file, with_texts))
        except UspaceError as error:
            reasons.append(f"{file} is left out: {error}")
    if reasons and not logs:
        raise UspaceError(" ".join(reasons[:5]))
    notes += reasons
    latest = []
    for same in grouped(logs, lambda log: (log.model, log.task, log.seed)).values():
        *earlier, last = sorted(same, key=lambda log: log.date)
        notes += [
            f"{log.path} is left out for the later {last.path.name}. Name it alone to see it."
            for log in earlier
        ]
        latest.append(last)
    return latest


def log_cell(log: Log, asked: str | None, notes: list[str]) -> ScoredCell:
    ids, name = sorted(log.outcomes), choose_name(log.names, asked)
    right = [log.verdicts[id_].get(name or "") for id_ in ids]
    status = [
        log.outcomes[id_][0] or (UNGRADED if one is None else "scored")
        for id_, one in zip(ids, right, strict=True)
    ]
    names = log.outcomes[ids[0]][1]
    scores = {score: np.array([log.outcomes[id_][1][score] for id_ in ids]) for score in names}
    wrong = np.array([not one or own != "scored" for one, own in zip(right, status, strict=True)])
    generated = len(names) == 1
    unit = "characters" if generated else ""
    cell = ScoredCell(
        log.model, log.task, log.seed, ids, np.array(status), wrong, scores, log.path, unit=unit
    )
    if name:
        notes.append(f"{log.task}: an answer counts as right by {name}.")
    else:
        notes.append(f"{cell.name} has no AUROC: {NO_VERDICT}")
    expected = log.results.get("n-samples", {}).get(log.task, {}).get("effective", len(ids))
    if expected != len(ids):
        notes.append(
            f"{log.path.name} holds {len(ids):,} items, where its results count {expected:,}."
        )
    if generated:
        words = ["--model_args", f"pretrained={log.model},record=True", "--tasks", log.task]
        notes.append(
            f"{cell.name}: a log holds no probabilities and no thinking, so its only score is the "
            "length in characters, and truncated answers count. For the others, add the flags of "
            f"that run to: lm_eval --model uspace-hf {shlex.join(words)}"
        )
    return cell


def _read(file: Path, with_texts: bool) -> Log:
    named = _SAMPLES.fullmatch(file.name)
    assert named
    if named["task"].startswith("uspace_"):
        raise UspaceError("it is of one of our own tasks, whose run folder gives the whole report.")
    seen: Counter[str] = Counter()
    line = 0
    try:
        log = Log(file, named["task"], named["date"] or "", _results(file, named["date"]))
        directions = log.results.get("higher_is_better", {}).get(log.task, {})
        with _open(file) as lines:
            for line, text in enumerate(lines, 1):
                if text.strip():
                    sample = json.loads(text)
                    id_ = str(sample["doc_id"])
                    seen[id_] += 1
                    log.outcomes[id_] = _outcome(sample)
                    if with_texts:
                        log.texts[id_] = Logged.of(sample, line)
                    # Older logs have a row for each filter, but do not name it.
                    name = sample.get("filter") or (
                        "none" if seen[id_] == 1 else f"filter{seen[id_]}"
                    )
                    for metric in sample.get("metrics") or [
                        key for key in sample if key not in _NOT_METRICS
                    ]:
                        log.verdicts[id_][f"{metric},{name}"] = as_verdict(
                            sample[metric], directions.get(metric)
                        )
    except UspaceError:
        raise
    except (
        OSError,
        EOFError,
        zlib.error,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        where = f"line {line}" if line else "it or its results file"
        raise UspaceError(
            f"{where} is not as lm-eval writes it ({error!r:.100}). Copy it again."
        ) from error
    if not log.outcomes:
        raise UspaceError("it is empty.")
    if len({len(scores) for _, scores in log.outcomes.values()}) > 1:
        raise UspaceError("it mixes generated answers and multiple choice.")
    return log


def _outcome(sample: Json) -> tuple[str | None, dict[str, float]]:
    firsts = [responses[0] for responses in sample["resps"]]
    if len(firsts) > 1 and all(isinstance(first, list) for first in firsts):
        # acc_mutual_info asks for each option once more, without the question.
        options = len(firsts) // 2 if "acc_mutual_info" in sample else len(firsts)
        return choice_outcome([float(first[0]) for first in firsts[:options]])
    is_generated = len(firsts) == 1 and isinstance(firsts[0], str)
    arguments = sample["arguments"]
    first_request = arguments["gen_args_0"] if isinstance(arguments, dict) else arguments[0]
    if not is_generated or len(first_request) < 2:
        raise UspaceError(
            "it has no single answer and no choice for each item, as with perplexity."
        )
    # Several processes repeat their last request once, which is no second answer.
    if len(sample["resps"][0]) > 2:
        raise UspaceError("it has repeats, but a score belongs to one answer.")
    return None, {"length": float(len(firsts[0]))}


def _results(samples: Path, date: str | None) -> Json:
    for path in sorted(samples.parent.glob(f"[!.]*_{date}.json*")):
        if _RESULTS.fullmatch(path.name):
            with _open(path) as file:
                return dict(json.load(file))
    return {}


def _open(path: Path) -> BinaryIO:
    return cast(BinaryIO, gzip.open(path)) if path.suffix == ".gz" else path.open("rb")
