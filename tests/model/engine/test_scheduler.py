"""Admitting, waiting and refilling, without a model."""

import random

import pytest

from lm_eval_uspace import UspaceError
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.scheduler import Scheduler
from lm_eval_uspace.model.transcript import StopRules

RULES = StopRules(None, [], None)


def jobs_of(*sizes):
    return [Job([0] * prompt, RULES, budget) for prompt, budget in sizes]


def step(scheduler):
    """One turn of the decoder. Returns how many rows it had."""
    for group, capacity in scheduler.admit():
        assert len({job.cached_length for job in group}) == 1
        assert capacity >= len(scheduler.running)
    rows = list(scheduler.running)
    for job in rows:
        job.push(1)
        job.is_decoded = job.finish is not None
    for change in (scheduler.remove_decoded, scheduler.evict_until_fit):
        before = list(scheduler.running)
        order = change()
        assert scheduler.running == [before[row] for row in order]
        # The cache moves rows in place, so only rows past its new end may move.
        assert all(row == place or row >= len(order) for place, row in enumerate(order))
    return len(rows)


def test_jobs_start_in_order_and_take_along_near_prompts_of_their_length():
    scheduler = Scheduler(jobs_of((3, 5), (9, 5), (3, 5), (9, 5), (4, 5)), 4)
    groups = [[job.cached_length for job in group] for group, _ in scheduler.admit()]
    assert groups == [[3, 3], [9, 9]]
    assert len(scheduler.waiting) == 1


def test_most_of_what_has_ended_is_a_beginning_of_the_order():
    draw = random.Random(0)
    jobs = jobs_of(*((draw.randint(10, 40), draw.randint(5, 30)) for _ in range(1000)))
    scheduler = Scheduler(jobs, 64)
    for ended in (250, 500, 750):
        while len(scheduler.finished) < ended:
            step(scheduler)
        assert [job.is_decoded for job in jobs].index(False) > 0.6 * ended


def test_a_finished_rows_place_is_filled():
    scheduler = Scheduler(jobs_of((5, 1), (4, 9), (3, 2)), 2)
    assert [step(scheduler) for _ in range(4)] == [2, 2, 2, 1]


def test_the_youngest_wait_when_rows_outgrow_the_memory():
    old, young = jobs_of((20, 5), (3, 5))
    room = [2]
    scheduler = Scheduler([old, young], 2, lambda _: 1 / room[0])
    step(scheduler)
    room[0] = 1
    scheduler.evict_until_fit()
    assert scheduler.running == [old]
    assert list(scheduler.waiting) == [young]
    assert young.tokens == [1]


def test_out_of_memory_with_one_row_names_the_remedies():
    scheduler = Scheduler(jobs_of((3, 5)), 1)
    list(scheduler.admit())
    with pytest.raises(UspaceError, match="single row.*parallelize"):
        scheduler.shrink_after_out_of_memory()


@pytest.mark.parametrize("seed", range(20))
def test_every_job_ends_once_with_all_its_tokens_whatever_happens(seed):
    draw = random.Random(seed)
    jobs = jobs_of(*((draw.randint(1, 9), draw.randint(1, 40)) for _ in range(60)))
    padded = {"padded_share": lambda length: length / 300}
    paged = {"padded_share": lambda _length: 0, "paged_share": lambda length: length / 300}
    scheduler = Scheduler(jobs, 12, **draw.choice([padded, paged]))
    while scheduler.running or scheduler.waiting:
        assert step(scheduler) <= 12
        if len(scheduler.running) > 2 and draw.random() < 0.02:
            scheduler.shrink_after_out_of_memory()
    assert sorted(scheduler.finished, key=jobs.index) == jobs
    assert all(len(job.tokens) == job.budget for job in jobs)


def test_out_of_memory_shrinks_from_the_size_attempted_and_the_batch_grows_again():
    scheduler = Scheduler(jobs_of(*((3 + n % 90, 4) for n in range(2000))), 64)
    next(scheduler.admit())  # The first small group asks for the room of all 64.
    scheduler.shrink_after_out_of_memory()
    sizes = [step(scheduler) for _ in range(60)]
    assert sizes[0] == 42
    assert sizes[-1] == 64
