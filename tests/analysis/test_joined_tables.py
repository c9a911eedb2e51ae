"""Which rows of users' tables and frames are taken for the same question."""

from dataclasses import replace

import numpy as np
import pandas as pd
from made_runs import make_run, make_trace

from lm_eval_uspace import analyze, load_answers
from lm_eval_uspace.data.item import ItemSet


def run_with_numbered_questions(root, model, questions):
    """Return the folder of a run whose ids are row numbers. Every third question is wrong."""
    run = make_run(root, model)
    items = ItemSet("made up", len(questions), 0, "ids", model * 8, is_paper=False)
    cell = run.cell("own", 41, items, "careful")
    cell.plan(map(str, range(len(questions))))
    for row, question in enumerate(questions):
        rng = np.random.default_rng(question)
        trace = make_trace(rng, f"q{question}", wrong=question % 3 == 0, task="own")
        cell.write(replace(trace, item=replace(trace.item, id=str(row))))
    return run.path


def test_frames_that_were_loaded_apart_are_paired_by_question_and_not_by_row_number(tmp_path):
    first = run_with_numbered_questions(tmp_path, "a", range(30))
    second = run_with_numbered_questions(tmp_path, "b", range(29, -1, -1))
    frames = [load_answers(first), load_answers(second)]
    for data in (pd.concat(frames), [frames[0], second]):
        gaps = analyze(data, compare_models="a:b", resamples=100).models
        (accuracy,) = gaps.query("metric == 'acc'").itertuples()
        assert accuracy.n == 30
        assert accuracy.low == accuracy.high == 0


def test_a_question_that_starts_with_its_tasks_name_stays_whole(tmp_path):
    long_questions = [f"translate sentence number {number} into French" for number in range(30)]
    questions = [*long_questions, "short one"]
    ours = pd.DataFrame({"model": "a", "task": "translate", "question": questions})
    ours = ours.assign(id=range(31), correct=np.arange(31) % 2, length=range(1, 32))
    ours.to_csv(tmp_path / "ours.csv", index=False)
    assert set(load_answers(tmp_path / "ours.csv")["question"]) == set(questions)

    theirs = ours.assign(model="b", task="french", id=range(100, 131))
    both = pd.concat([ours, theirs])
    result = analyze(both, compare_models="a:b", same_task="translate=french", resamples=100)
    (accuracy,) = result.models.query("metric == 'acc'").itertuples()
    assert accuracy.n == 31


def test_same_task_matches_answers_that_are_known_only_by_a_long_id():
    ids = [f"a-long-item-id-{number}" for number in range(30)]
    frames = []
    for model, task in (("a", "old"), ("b", "new")):
        frame = pd.DataFrame({"model": model, "task": task, "id": ids, "length": range(1, 31)})
        keys = [f"{task} {item_id}" for item_id in ids]
        frames.append(frame.assign(correct=np.arange(30) % 2, question_key=keys))
    result = analyze(pd.concat(frames), compare_models="a:b", same_task="old=new", resamples=100)
    (accuracy,) = result.models.query("metric == 'acc'").itertuples()
    assert accuracy.n == 30


def test_one_question_about_several_passages_is_several_questions(tmp_path):
    """Both models are right on the even passages. The second has them in the reverse order."""
    numbers = np.array([*range(40), *range(39, -1, -1)])
    frame = pd.DataFrame({"model": np.repeat(["a", "b"], 40), "id": [*range(40)] * 2})
    frame = frame.assign(correct=1 - numbers % 2, length=numbers)
    frame["question"] = np.where(numbers < 20, "What is the main idea?", "Who wrote this text?")
    frame["passage"] = [f"Passage {number}" for number in numbers]
    saved = tmp_path / "scores.csv"
    frame.to_csv(saved, index=False)
    gaps = analyze(frame, compare_models="a:b", resamples=100).models
    (accuracy,) = gaps.query("metric == 'acc'").itertuples()
    assert accuracy.n == 40
    assert accuracy.low == accuracy.high == 0
    assert load_answers(saved).question_key.nunique() == 40


def test_a_question_pairs_models_that_retrieved_different_passages():
    frame = pd.DataFrame({"model": np.repeat(["a", "b"], 40), "correct": [0, 1] * 40, "length": 5})
    frame["question"] = [f"What is the capital of country {number}?" for number in range(40)] * 2
    frame["context"] = [f"Passage {number}" for number in range(80)]
    gaps = analyze(frame, compare_models="a:b", resamples=100).models
    assert gaps.query("metric == 'acc'").n.tolist() == [40]
