"""Read the results of lm-eval's built-in triviaqa, mmlu_pro and leaderboard_mmlu_pro tasks.

`uspace report --leaderboard` shows their accuracy next to that of our task on the same benchmark.
"""

import json
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.data.logs import read_log
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

# lm-eval splits `mmlu_pro` into one task for each of these subjects.
_SUBJECTS = (
    "biology", "business", "chemistry", "computer_science", "economics", "engineering", "health",
    "history", "law", "math", "other", "philosophy", "physics", "psychology",
)  # fmt: skip
_FIX_SAMPLES = (
    "Replace it with the complete file that lm_eval wrote. Or move that run's samples files to "
    "another folder, to compare only the overall accuracy."
)


@dataclass(frozen=True)
class LeaderboardTask:
    """A built-in lm-eval task whose benchmark is also one of our tasks."""

    name: str
    parts: tuple[str, ...]
    """The names of its subtasks in lm-eval's results, or just its own name if it has none."""
    metric: str
    filter: str
    """The name of lm-eval's filter. lm-eval stores the accuracy under the key "metric,filter"."""
    report_names: tuple[str, ...]
    """The tasks in a report that this task is compared with, such as `uspace_triviaqa`."""
    grading: str
    """How the task grades an answer, in words."""


# The names that MMLU-Pro has in our runs, in lm-eval's logs and in other people's score files.
_MMLU_PRO = ("uspace_mmlu_pro", "mmlu_pro", "mmlupro")
LEADERBOARD_TASKS = (
    LeaderboardTask(
        name="triviaqa",
        parts=("triviaqa",),
        metric="exact_match",
        filter="remove_whitespace",
        report_names=("uspace_triviaqa", "triviaqa"),
        grading="the text up to the first newline, full stop or comma must equal an alias",
    ),
    LeaderboardTask(
        name="mmlu_pro",
        parts=tuple(f"mmlu_pro_{subject}" for subject in _SUBJECTS),
        metric="exact_match",
        filter="custom-extract",
        report_names=_MMLU_PRO,
        grading='the letter after the first "answer is" in the generated text',
    ),
    LeaderboardTask(
        name="leaderboard_mmlu_pro",
        parts=("leaderboard_mmlu_pro",),
        metric="acc",
        filter="none",
        report_names=_MMLU_PRO,
        grading="the most likely option letter, with nothing generated",
    ),
)


@dataclass(frozen=True)
class LeaderboardResult:
    """One model's result on a `LeaderboardTask`."""

    task: LeaderboardTask
    path: Path
    """The results file."""
    model: str
    accuracy: float
    n: int
    """The number of items."""
    parts: list[str]
    """The task's parts that were run."""
    shots: list[int]
    """The distinct numbers of few-shot examples among those parts, such as [5]."""
    chat_template: bool
    """Whether the prompts were put in the model's chat template."""
    generation: Json
    """The task's `generation_kwargs`."""
    right: dict[str, float] | None
    """By item id, 1 for a right answer and 0 for a wrong one. None if no samples were logged."""


def read_leaderboard(path: Path) -> list[LeaderboardResult]:
    """Read a results file of lm-eval, or all such files at any depth in a folder."""
    if not path.exists():
        raise UspaceError(f"There is no {path}. Give --leaderboard the --output_path of lm_eval.")
    patterns = (
        "results*.json",  # lm-eval's usual name, such as results_2025-01-31T12-00-00.json.
        # `--output_path out.json` gives out_2025-01-31T12-00-00.json. `[!.]` skips hidden files.
        "[!.]*_????-??-??T*.json",
    )
    files = {path} if path.is_file() else set()
    for pattern in patterns:
        # Skip files of logged samples. Their names have a date too, so the second pattern matches
        # any that ends in .json instead of the usual .jsonl.
        files.update(file for file in path.rglob(pattern) if not file.match("samples_*"))
    results = []
    for file in sorted(files):
        results += _read_results(file)
    if not results:
        names = ", ".join(task.name for task in LEADERBOARD_TASKS)
        raise UspaceError(
            f"{path} holds no lm-eval results for {names}. "
            "Run one of them with --output_path, and with --log_samples to compare on shared items."
        )
    return results


def _read_results(file: Path) -> list[LeaderboardResult]:
    """Return a result for each of the `LEADERBOARD_TASKS` that occurs in one results file."""
    try:
        data = json.loads(file.read_bytes())
        tasks = [task for task in LEADERBOARD_TASKS if data["results"].keys() & set(task.parts)]
        return [_result(file, data, task) for task in tasks]
    except UspaceError:  # Keep its message. As a `ValueError`, it would be caught below.
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UspaceError(
            f"Cannot read {file} as the results of built-in lm-eval tasks ({error!r}). Pass the "
            "results_<date>.json that lm_eval wrote, unchanged."
        ) from error


def _result(file: Path, data: Json, task: LeaderboardTask) -> LeaderboardResult:
    """Return one task's result. Its accuracy is the mean over its parts, weighted by size."""
    parts = [name for name in task.parts if name in data["results"]]
    # "effective" is the number of items that ran, after any --limit.
    sizes = {name: int(data["n-samples"][name]["effective"]) for name in parts}
    key = f"{task.metric},{task.filter}"
    n_right = sum(float(data["results"][name][key]) * size for name, size in sizes.items())
    return LeaderboardResult(
        task=task,
        path=file,
        model=str(data.get("model_name") or "an unnamed model"),
        accuracy=n_right / sum(sizes.values()),
        n=sum(sizes.values()),
        parts=parts,
        shots=sorted({int(data["n-shot"][name] or 0) for name in parts}),
        chat_template=bool(data.get("chat_template")),
        # All parts have the same generation settings, so only the first part's are read.
        generation=data["configs"][parts[0]].get("generation_kwargs") or {},
        right=_logged_verdicts(file, task, sizes),
    )


def _logged_verdicts(
    results_file: Path, task: LeaderboardTask, sizes: dict[str, int]
) -> dict[str, float] | None:
    """Map each item's id to 1 if right and 0 if wrong. Return None if no samples were logged.

    `sizes` gives the number of items that ran in each of the task's parts.
    """
    # lm-eval writes `samples_<task>_<date>.jsonl` beside `results_<date>.json`.
    date = results_file.stem.rpartition("_")[2]
    size_by_file = {
        results_file.with_name(f"samples_{name}_{date}.jsonl"): size for name, size in sizes.items()
    }
    # If only some of the files are missing, `_sample_rows` raises an error for the first of those.
    if not any(file.exists() for file in size_by_file):
        return None
    right: dict[str, float] = {}
    for file, size in size_by_file.items():
        rows = _sample_rows(file, task)
        if len(rows) != size:
            raise UspaceError(
                f"{file} holds {len(rows)} items, where {results_file.name} counts {size}. "
                f"{_FIX_SAMPLES}"
            )
        # TriviaQA lists most questions twice under one id, and `uspace_triviaqa` keeps the first
        # copy. To match it, keep the verdict of the copy that comes first in the data set.
        for _position, item_id, verdict in sorted(rows):
            right.setdefault(item_id, verdict)
    return right


def _sample_rows(file: Path, task: LeaderboardTask) -> list[tuple[int, str, float]]:
    """Return each logged item's position in the data set, its id, and its verdict as 1 or 0."""
    try:
        log = read_log(file, with_responses=False)
        metric_key = f"{task.metric},{task.filter}"
        if any(item.question_id is None for item in log.items.values()):
            raise UspaceError("an item has no question_id")  # The handler below adds the file name.
        rows = []
        for doc_id, item in log.items.items():  # lm-eval's `doc_id` is the position, such as "17".
            verdict = 1.0 if item.verdicts[metric_key] else 0.0
            rows.append((int(doc_id), str(item.question_id), verdict))
        return rows
    except (UspaceError, KeyError) as error:
        raise UspaceError(f"Cannot read the samples in {file} ({error}). {_FIX_SAMPLES}") from error
