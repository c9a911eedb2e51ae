"""The paged cache, and steps that run ahead of the host."""

import logging

import pytest
import tiny
import torch
from driving import assert_same_traces, evaluate, traces_by_id
from engines import generate, make_runner
from model.engine.test_engine import RULES, assert_exact, make_jobs, tokens_of

from lm_eval_uspace.model.engine import decode, self_test
from lm_eval_uspace.model.engine.batch import PagedBatch
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.self_test import choose_page_size
from lm_eval_uspace.store.settings import Sampling

pytestmark = pytest.mark.slow

LONG = [Job([1, 2], RULES, 600)]
WITHOUT_PAGES = ("mistral", "gpt-oss")  # Only sliding windows; sinks.


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name not in WITHOUT_PAGES])
@pytest.mark.parametrize("steps_at_once", [1, 5])
def test_pages_give_the_tokens_of_padding_and_the_signals_of_a_plain_pass(family, steps_at_once):
    model, sampling = tiny.random_model(family), Sampling(1.0)
    runner = make_runner(model, batch_size=4)
    assert choose_page_size(runner, LONG) == 64
    assert choose_page_size(runner, make_jobs()) == 0
    expected, jobs = tokens_of(generate(runner, make_jobs(), sampling)), make_jobs()
    paged = generate(runner, make_jobs(), sampling, 4, steps_at_once)
    assert tokens_of(paged) == expected
    assert_exact(paged, model)
    for job in jobs[2:]:
        job.push_all(expected[job.sampling_seed][: job.budget // 2])
    assert tokens_of(generate(runner, jobs, sampling, 4, steps_at_once)) == expected


def test_long_prompts_are_padded_unless_budgets_or_an_outlier_leave_much_room():
    runner = make_runner(tiny.random_model(), batch_size=4)

    def page(prompts, budget):
        return choose_page_size(runner, [Job([1] * n, RULES, budget) for n in prompts])

    assert page([600, 800, 1000], 256) == 0
    assert page([600, 800, 1000], 2048) == 64
    assert page([60, 80, 1000], 16) == 64


def test_a_model_that_pages_fail_is_padded_and_says_so(caplog):
    caplog.set_level(logging.INFO)
    assert [choose_page_size(make_runner(tiny.random_model(f)), LONG) for f in WITHOUT_PAGES] == [
        0,
        0,
    ]
    assert caplog.text.count("padded to the longest") == 1


def test_pages_obey_a_window_that_only_the_mask_knows_of():
    model = tiny.random_model("olmo3")
    runner = make_runner(model, batch_size=4)
    runner.new_cache = lambda: type(runner).new_cache(make_runner(tiny.random_model()))
    assert_exact(generate(runner, make_jobs(), page=4), model)


def test_a_row_holds_no_page_beyond_its_length_and_the_memory_is_filled(monkeypatch):
    runner, seen, step = make_runner(tiny.random_model()), [], PagedBatch.step

    def counting(batch, tokens):
        result = step(batch, tokens)
        assert len(batch.pages.owner) == sum(-(-length // 4) for length in batch.lengths)
        assert len(batch.pages.layers[0].pools[0]) <= 1.125 * len(batch.pages.owner) + 1
        seen.append(sum(batch.lengths))
        return result

    def share(row_bytes):
        return lambda tokens: tokens / 240 if row_bytes == runner.page_bytes else 0

    expected = tokens_of(generate(runner, make_jobs(20, longest=120), Sampling(1.0)))
    monkeypatch.setattr(PagedBatch, "step", counting)
    monkeypatch.setattr(decode, "memory_share", share)
    jobs = generate(runner, make_jobs(20, longest=120), Sampling(1.0), page=4)
    assert tokens_of(jobs) == expected
    assert 230 < max(seen) <= 245


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3.5"])
@pytest.mark.parametrize("why", ["ragged", "memory", None])
def test_a_padded_batch_moves_to_pages_when_they_pay(family, why, monkeypatch):
    def jobs():
        equal = [Job([1, 2, n], RULES, 40, sampling_seed=n) for n in range(8)]
        return make_jobs(12, longest=60) if why == "ragged" else equal

    model = tiny.random_model(family)
    runner = make_runner(model, max_batch_size=4)
    expected = tokens_of(generate(runner, jobs(), Sampling(1.0)))
    monkeypatch.setattr(decode, "LONGEST_PADDED", 35)
    if why == "memory":
        monkeypatch.setattr(decode, "memory_share", lambda _: lambda tokens: tokens / 120)
    decoder = Decoder(runner, jobs(), Sampling(1.0), page=4, padded_first=True)
    done, was_paged = [], []
    for job in decoder.run():
        done.append(job)
        was_paged.append(isinstance(decoder.batch, PagedBatch))
    assert was_paged[0] == (why == "memory")
    assert was_paged[-1] == (why is not None)
    assert tokens_of(done) == expected
    assert_exact(done, model)


@pytest.mark.parametrize("failing_call", [2, 9, 20])
def test_out_of_memory_among_steps_that_ran_ahead_loses_nothing(failing_call):
    model, calls = tiny.random_model("gemma3"), iter(range(10**6))
    runner = make_runner(model)
    expected = tokens_of(generate(runner, make_jobs()))

    def fail_once(*_):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_hook(fail_once):
        jobs = generate(runner, make_jobs(), page=4, steps_at_once=4)
    assert tokens_of(jobs) == expected
    assert_exact(jobs, model)


def test_a_run_is_the_same_in_pages_with_forcing_and_poisoned_rows(thinker, tmp_path, monkeypatch):
    options = {"limit": 150, "batch_size": 8, "model_args": {"think_budget": 6}}
    evaluate(thinker, tmp_path / "padded", **options)
    start, decoders = Decoder.__init__, []

    def running_ahead(decoder, *args, **more):
        start(decoder, *args, **more)
        decoder.steps_at_once = 8
        decoders.append(decoder)

    monkeypatch.setattr(Decoder, "__init__", running_ahead)
    monkeypatch.setattr(self_test, "LONGEST_PADDED", 0)
    monkeypatch.setattr(self_test, "FULL_ENOUGH", 1)
    monkeypatch.setattr(decode, "LONGEST_PADDED", 0)
    monkeypatch.setattr(decode, "MAX_PADDING", 0.02)
    evaluate(thinker, tmp_path / "paged", **options)
    traces = traces_by_id(tmp_path / "paged")
    assert_same_traces(traces, traces_by_id(tmp_path / "padded"))
    paged = [decoder.batch for decoder in decoders if isinstance(decoder.batch, PagedBatch)]
    assert 64 in [batch.page for batch in paged]
    assert any(trace.forced for trace in traces.values())
    assert any(trace.finish == "non_finite" for trace in traces.values())


@pytest.mark.parametrize("family", ["llama", "gemma4", "qwen3.5"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.6, 0.95), Sampling(1.0, 0.95, 20)])
@pytest.mark.parametrize("page", [0, 4])
@torch.inference_mode()
def test_steps_read_no_value_from_the_device(family, sampling, page):
    """A tensor on the meta device has no values, so any read of one raises."""
    runner, jobs = make_runner(tiny.random_model(family), batch_size=3), make_jobs(3)
    decoder = Decoder(runner, jobs, sampling, page=page)
    for group, capacity in decoder.scheduler.admit():
        decoder._prefill(group, capacity)
    runner.model.to("meta")
    runner.device = torch.device("meta")
    for layer in decoder.batch.cache.layers:
        vars(layer).update(_on_meta(vars(layer)))
    steps = decoder.run_ahead(decoder.scheduler.running, 6)
    assert [step.tokens.shape for step in steps] == [(3,)] * 6
    assert steps[-1].signals.is_meta


def _on_meta(value):
    if isinstance(value, dict):
        return {key: _on_meta(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_on_meta(part) for part in value]
    return value.to("meta") if isinstance(value, torch.Tensor) else value
