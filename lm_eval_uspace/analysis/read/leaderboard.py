"""Read what lm-eval's own triviaqa, mmlu_pro and leaderboard_mmlu_pro runs leave on disk."""

import json
from dataclasses import dataclass
from pathlib import Path

from lm_eval_uspace.data.logs import read_log
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

_SUBJECTS = (
    "biology", "business", "chemistry", "computer_science", "economics", "engineering", "health",
    "history", "law", "math", "other", "philosophy", "physics", "psychology",
)  # fmt: skip


@dataclass(frozen=True)
class LeaderboardTask:
    """One of lm-eval's tasks on a benchmark that we have too."""

    name: str
    parts: tuple[str, ...]
    """The tasks in lm-eval's results that make it up."""
    metric: str
    filter: str
    ours: tuple[str, ...]
    """The names under which the same benchmark can appear in a report."""
    grading: str


_MMLU_PRO = ("uspace_mmlu_pro", "mmlu_pro", "mmlupro")
LEADERBOARD_TASKS = (
    LeaderboardTask(
        name="triviaqa",
        parts=("triviaqa",),
        metric="exact_match",
        filter="remove_whitespace",
        ours=("uspace_triviaqa", "triviaqa"),
        grading="the text up to the first newline, full stop or comma must equal an alias",
    ),
    LeaderboardTask(
        name="mmlu_pro",
        parts=tuple(f"mmlu_pro_{subject}" for subject in _SUBJECTS),
        metric="exact_match",
        filter="custom-extract",
        ours=_MMLU_PRO,
        grading='the letter after the first "answer is" in the generated text',
    ),
    LeaderboardTask(
        name="leaderboard_mmlu_pro",
        parts=("leaderboard_mmlu_pro",),
        metric="acc",
        filter="none",
        ours=_MMLU_PRO,
        grading="the most likely option letter, with nothing generated",
    ),
)


@dataclass(frozen=True)
class LeaderboardResult:
    task: LeaderboardTask
    path: Path
    model: str
    accuracy: float
    n: int
    parts: list[str]
    """Those of the task's parts that were run."""
    shots: list[int]
    chat_template: bool
    generation: Json
    right: dict[str, float] | None
    """1 or 0 by item id, if samples were logged."""


def read_leaderboard(path: Path) -> list[LeaderboardResult]:
    """`path` is a results file of lm-eval, or a folder with some at any depth."""
    if not path.exists():
        raise UspaceError(f"There is no {path}. Give --leaderboard the --output_path of lm_eval.")
    # An --output_path that ends in .json gives <its stem>_<date>.json.
    patterns = ("results*.json", "[!.]*_????-??-??T*.json")
    named = {file for p in patterns for file in path.rglob(p) if not file.match("samples_*")}
    found = [
        result for file in ([path] if path.is_file() else sorted(named)) for result in _read(file)
    ]
    if not found:
        names = ", ".join(task.name for task in LEADERBOARD_TASKS)
        raise UspaceError(
            f"{path} holds no lm-eval results for {names}. "
            "Run one of them with --output_path, and with --log_samples to compare on shared items."
        )
    return found


def _read(file: Path) -> list[LeaderboardResult]:
    try:
        data = json.loads(file.read_bytes())
        run = [task for task in LEADERBOARD_TASKS if data["results"].keys() & set(task.parts)]
        return [_result(file, data, task) for task in run]
    except UspaceError:
        raise
    except (OSError, ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise UspaceError(
            f"Cannot read {file} as the results of stock lm-eval tasks ({error!r}). Pass the "
            "results_<date>.json that lm_eval wrote, unchanged."
        ) from error


def _result(file: Path, data: Json, task: LeaderboardTask) -> LeaderboardResult:
    parts = [name for name in task.parts if name in data["results"]]
    sizes = {name: int(data["n-samples"][name]["effective"]) for name in parts}
    key = f"{task.metric},{task.filter}"
    right = sum(float(data["results"][name][key]) * size for name, size in sizes.items())
    return LeaderboardResult(
        task=task,
        path=file,
        model=str(data.get("model_name") or "an unnamed model"),
        accuracy=right / sum(sizes.values()),
        n=sum(sizes.values()),
        parts=parts,
        shots=sorted({int(data["n-shot"][name] or 0) for name in parts}),
        chat_template=bool(data.get("chat_template")),
        generation=data["configs"][parts[0]].get("generation_kwargs") or {},
        right=_samples(file, task, sizes),
    )


def _samples(
    results: Path, task: LeaderboardTask, sizes: dict[str, int]
) -> dict[str, float] | None:
    date = results.stem.rpartition("_")[2]
    files = {results.with_name(f"samples_{name}_{date}.jsonl"): n for name, n in sizes.items()}
    if not any(file.exists() for file in files):
        return None
    right: dict[str, float] = {}
    for file, size in files.items():
        rows = _sample_rows(file, task)
        if len(rows) != size:
            raise UspaceError(
                f"{file} holds {len(rows)} items, where {results.name} counts {size}. Copy it "
                "again, or move that run's samples away to compare without them."
            )
        # TriviaQA lists most questions twice, and our pool takes the first row of each.
        for _, id_, value in sorted(rows):
            right.setdefault(id_, value)
    return right


def _sample_rows(file: Path, task: LeaderboardTask) -> list[tuple[int, str, float]]:
    """Each item's position, id and verdict."""
    try:
        log, name = read_log(file, with_responses=False), f"{task.metric},{task.filter}"
        if any(item.question_id is None for item in log.items.values()):
            raise UspaceError("an item has no question_id")
        return [
            (int(id_), str(item.question_id), float(bool(item.verdicts[name])))
            for id_, item in log.items.items()
        ]
    except (UspaceError, KeyError) as error:
        raise UspaceError(
            f"Cannot read the samples in {file} ({error}). Copy it again, or move that run's "
            "samples away to compare without them."
        ) from error
