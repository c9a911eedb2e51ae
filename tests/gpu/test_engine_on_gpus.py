"""Decoding and the replay on pretend GPUs give the CPU's float32 traces, and seldom wait."""

import gc

import numpy as np
import pytest
import tiny
import torch
from engines import BASIS, BLOCK
from gpu.layouts import LAYOUTS, on_gpus, save_layout, spread_over
from model.engine.test_engine import RULES, make_jobs, unread

from lm_eval_uspace import load_model
from lm_eval_uspace.model.engine import decode
from lm_eval_uspace.model.engine.batch import PagedBatch
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.self_test import (
    choose_decoding_mode,
    choose_forced_pass_mode,
    choose_page_size,
)
from lm_eval_uspace.store.settings import Sampling

pytestmark = pytest.mark.slow

SAMPLING = Sampling(1.0, 0.95, 20)
PAGE = 4
LONG_JOBS = [Job([1, 2], RULES, 600)]


@pytest.fixture(scope="module", params=LAYOUTS)
def folder(request, tmp_path_factory):
    return save_layout(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def cpu_jobs(folder):
    return list(Decoder(load_runner(folder), few_jobs(), SAMPLING).run())


def few_jobs():
    return make_jobs(5, longest=20)


def load_runner(folder, **args):
    """Load a model as the product does, and check that its self-test allows batches."""
    runner = load_model(folder, lens="off", block=BLOCK, **args).source.recorder.runner
    runner.basis = torch.tensor(BASIS, dtype=torch.float32)
    choose_decoding_mode(runner)
    assert runner.mode == "batched"
    return runner


def assert_same_records(jobs, expected_jobs):
    assert len(jobs) == len(expected_jobs)
    by_stream = {job.sampling_seed: job for job in jobs}
    for expected in expected_jobs:
        job = by_stream[expected.sampling_seed]
        assert job.tokens == expected.tokens
        for name in ("signals", "coordinates", "state"):
            np.testing.assert_allclose(getattr(job, name), getattr(expected, name), atol=1e-4)


@pytest.mark.parametrize("count", [1, 2])
def test_padded_and_paged_decoding_and_the_replay_equal_the_cpus(folder, cpu_jobs, count):
    with on_gpus(count):
        runner = load_runner(folder, batch_size=3, **spread_over(count))
        choose_forced_pass_mode(runner)
        assert runner.can_batch_forced_passes
        assert choose_page_size(runner, LONG_JOBS) > 0
        for page in (0, PAGE):
            decoder = Decoder(runner, few_jobs(), SAMPLING, page=page)
            assert_same_records(list(decoder.run()), cpu_jobs)
            assert isinstance(decoder.batch, PagedBatch) == bool(page)
        assert_same_records(list(replay(runner, unread(cpu_jobs))), cpu_jobs)


@pytest.mark.parametrize(("count", "page"), [(1, 0), (2, PAGE)])
def test_running_out_of_memory_loses_nothing(folder, count, page, caplog):
    def jobs():
        return [Job([row + 1] * 20, RULES, 4, sampling_seed=row) for row in range(6)]

    def decode_all(runner, jobs):
        return list(Decoder(runner, jobs, SAMPLING, page=page).run())

    def replay_all(runner, jobs):
        return list(replay(runner, unread(jobs)))

    expected = decode_all(load_runner(folder), jobs())
    with on_gpus(count) as gpus:
        runner = load_runner(folder, batch_size=6, **spread_over(count))
        choose_forced_pass_mode(runner)
        for work, inputs in ((decode_all, jobs), (replay_all, lambda: expected)):
            # Leave just the memory that four of the six rows take.
            gpus.memory_fraction = 1
            gc.collect()
            gpus.peak.clear()
            work(runner, inputs()[:4])
            gpus.memory_fraction = max(gpus.peak.values()) / gpus.memory
            gpus.memory_errors = 0
            assert_same_records(work(runner, inputs()), expected)
            assert gpus.memory_errors > 0
    assert "Out of memory. Going on" in caplog.text


@pytest.mark.parametrize("count", [1, 2])
@torch.inference_mode()
def test_the_host_waits_a_fixed_few_times_in_eight_steps_whatever_the_rows(folder, count):
    with on_gpus(count) as gpus:
        runner = load_runner(folder, **spread_over(count))
        for page, rows in ((0, 2), (0, 24), (PAGE, 2), (PAGE, 24)):
            jobs = [
                Job([row + 1] * (3 + row % 2), RULES, 20, sampling_seed=row) for row in range(rows)
            ]
            decoder = Decoder(runner, jobs, SAMPLING, page=page)
            decoder._turn()  # It also prefills.
            gpus.waits.clear()
            decoder._turn()
            assert [len(job.tokens) for job in jobs] == [1 + 2 * decode.STEPS_AT_ONCE] * rows
            # One read each for the tokens, the signals and the coordinates.
            assert gpus.waits.total() == 3, gpus.waits
            gpus.waits.clear()
            decoder._turn()
            assert all(job.has_all_signals for job in jobs)
            # Every row ended, so there is one more read, for all their read-out states.
            assert gpus.waits.total() == 4, gpus.waits


def test_a_planted_device_fault_fails_these_tests_although_the_engine_swallows_it(
    tmp_path, monkeypatch
):
    folder = tiny.save(tiny.random_model(), tmp_path)
    # The mask of a padded batch is now built from lengths that were left on the CPU.
    monkeypatch.setattr(
        "lm_eval_uspace.model.engine.batch.send_to_device", lambda tensor, _device: tensor
    )
    with pytest.raises(AssertionError, match="same device"), on_gpus(1):
        runner = load_model(folder, lens="off").source.recorder.runner
        choose_decoding_mode(runner)
    assert runner.mode == "alone"


def test_bfloat16_passes_the_self_tests_with_the_products_that_only_cuda_has(folder):
    with on_gpus(1):
        assert choose_page_size(load_runner(folder, dtype="bfloat16"), LONG_JOBS) > 0
