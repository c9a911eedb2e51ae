"""lm-eval's logged samples as a `ScoredCell`, with the task's own verdicts."""

import shlex

import numpy as np

from lm_eval_uspace.analysis.scored import PREDICTION, ScoredCell
from lm_eval_uspace.data.logs import LoggedItem, SampleLog
from lm_eval_uspace.grading.grader import NO_VERDICT, choose_metric, usable_metrics
from lm_eval_uspace.grading.verdict import Verdict
from lm_eval_uspace.scores.choices import choice_outcome, ranked_values


def log_cell(log: SampleLog, asked: str | None, notes: list[str]) -> ScoredCell:
    ids, name = sorted(log.items), choose_metric(usable_metrics(log.metrics), asked)
    items = [log.items[id_] for id_ in ids]
    rows = [_row(item, name or "") for item in items]
    predictions = [item.predictions.get(str(name).partition(",")[2], "") for item in items]
    generated = isinstance(items[0].response, int)
    cell = ScoredCell(
        *(log.model, log.task, log.seed, ids),
        status=np.array([verdict.status for verdict, _ in rows]),
        wrong=np.array([not verdict.correct for verdict, _ in rows]),
        scores={
            score: np.array([own.get(score, np.nan) for _, own in rows]) for score in rows[0][1]
        },
        source=log.path,
        unit="characters" if generated else "",
        questions=[item.question for item in items],
        columns={PREDICTION: np.array(predictions, object)} if any(predictions) else {},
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


def _row(item: LoggedItem, metric: str) -> tuple[Verdict, dict[str, float]]:
    verdict = Verdict.from_task_metric(item.verdicts.get(metric))
    if isinstance(item.response, int):
        return verdict, {"length": float(item.response)}
    status, scores = choice_outcome(ranked_values(item.response, metric))
    return Verdict.none(status) if status else verdict, scores
