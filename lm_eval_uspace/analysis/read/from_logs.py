"""lm-eval's logged samples as a `ScoredCell`, with the task's own verdicts."""

import shlex
from dataclasses import replace

import numpy as np

from lm_eval_uspace.analysis.scored import PREDICTION, ScoredCell
from lm_eval_uspace.data.logs import Log
from lm_eval_uspace.grading.grader import NO_VERDICT, UNGRADED, choose_name, usable_names
from lm_eval_uspace.scores.choices import choice_outcome, ranked_values


def log_cell(log: Log, asked: str | None, notes: list[str]) -> ScoredCell:
    ids, name = sorted(log.responses), choose_name(usable_names(log.verdicts.values()), asked)
    outcomes = {
        id_: (None, {"length": float(one)})
        if isinstance(one, int)
        else choice_outcome(ranked_values(one.logprobs, one.count, one.texts, name))
        for id_, one in log.responses.items()
    }
    right = [log.verdicts[id_].get(name or "") for id_ in ids]
    status = [
        outcomes[id_][0] or (UNGRADED if one is None else "scored")
        for id_, one in zip(ids, right, strict=True)
    ]
    names = outcomes[ids[0]][1]
    scores = {
        score: np.array([outcomes[id_][1].get(score, np.nan) for id_ in ids]) for score in names
    }
    wrong = np.array([not one or own != "scored" for one, own in zip(right, status, strict=True)])
    generated = isinstance(log.responses[ids[0]], int)
    unit = "characters" if generated else ""
    cell = ScoredCell(
        log.model, log.task, log.seed, ids, np.array(status), wrong, scores, log.path, unit=unit
    )
    cell = replace(cell, questions=[log.questions[id_] for id_ in ids])
    predictions = [log.predictions[id_].get(str(name).partition(",")[2], "") for id_ in ids]
    if any(predictions):
        cell = replace(cell, columns={PREDICTION: np.array(predictions, object)})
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
