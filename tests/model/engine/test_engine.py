import logging
from types import SimpleNamespace

import numpy as np
import plain
import pytest
import tiny
import torch
import transformers as hf
from accelerate import dispatch_model
from engines import BASIS, BLOCK, generate, make_runner, small_chunks

from lm_eval_uspace import UspaceError
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.model.architecture import cache_value_count
from lm_eval_uspace.model.engine import decode, scheduler
from lm_eval_uspace.model.engine.batch import PaddedBatch
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import CHUNK_TOKENS
from lm_eval_uspace.model.engine.signals import token_signals
from lm_eval_uspace.model.lens.basis import BasisMaker
from lm_eval_uspace.model.memory import rows_that_fit
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling

pytestmark = pytest.mark.slow

RULES = StopRules(tiny.tokenizer(), [], None)


def make_jobs(count=9, longest=30, shared=10):
    """Prompts and answers on both sides of the sliding window, some prompts twice."""
    random = np.random.default_rng(1)
    prefix = random.integers(0, 250, shared).tolist()
    prompts = [prefix + random.integers(0, 250, n).tolist() for n in random.integers(1, 20, count)]
    prompts[1] = prompts[0]
    budgets = [1, 2, *random.integers(3, longest, count - 2).tolist()]
    return [Job(prompts[i], RULES, budgets[i], sampling_seed=i) for i in range(count)]


def assert_exact(jobs, model):
    for job in jobs:
        item = Item("1", "short", "?", "?", "x")
        trace = job.trace("task", 0, item, SimpleNamespace(width=32, vocab_size=tiny.VOCAB))
        assert len(trace.token_ids) == job.budget
        plain.assert_trace_matches(trace, model, BLOCK, BASIS)


def unread(jobs):
    """Jobs with the same tokens, and no signals."""
    twins = [
        Job(job.prompt_ids, RULES, job.budget, sampling_seed=job.sampling_seed) for job in jobs
    ]
    for twin, job in zip(twins, jobs, strict=True):
        twin.push_all(job.tokens)
    return twins


def tokens_of(jobs):
    return {job.sampling_seed: job.tokens for job in jobs}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_records_its_own_logits_and_states_and_has_a_basis(
    family, monkeypatch, tmp_path
):
    small_chunks(monkeypatch, 7)
    monkeypatch.setattr("lm_eval_uspace.model.engine.cache.HEADROOM", 5)
    model = tiny.random_model(family)
    runner = make_runner(model, batch_size=4)
    assert runner.mode == "batched"
    assert runner.can_batch_forced_passes
    for shared in (0, 10):
        jobs = generate(runner, make_jobs(shared=shared))
        assert len(jobs) == 9
        assert max(job.budget for job in jobs) > 2 * tiny.WINDOW
        assert_exact(jobs, model)
    assert_exact(list(replay(runner, unread(jobs))), model)

    (tmp_path / "corpus").write_text("The river rises in the hills and flows north.\n" * 2)
    spec = ModelSpec(tiny.save(model, tmp_path / family), corpus=str(tmp_path / "corpus"))
    basis = BasisMaker(spec).make(lambda: model).matrix
    torch.testing.assert_close(basis.T @ basis, torch.eye(4), atol=1e-5, rtol=0)
    assert spec.architecture.gain_offset() == (family in ("qwen3.5", "gemma3"))


@pytest.mark.parametrize("family", ["llama", "gemma3", "gemma4", "gpt2"])
def test_the_estimate_from_the_config_is_the_size_of_the_real_cache(family):
    model = tiny.random_model(family)
    sizes = make_runner(model).cache_sizes
    measured = sum(size * min(most, 500) for (_, most), size in sizes.items() if most > 1)
    assert 4 * cache_value_count(model.config, 500) == measured


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_jobs_that_have_tokens_already_go_on_as_if_they_had_never_stopped(family):
    model = tiny.random_model(family)
    runner = make_runner(model, batch_size=4)
    sampling = Sampling(1.0)  # Under top-p, rounding can swap two tokens that nearly tie.
    expected, jobs = tokens_of(generate(runner, make_jobs(), sampling)), make_jobs()
    for job in jobs[2:]:
        job.push_all(expected[job.sampling_seed][: job.budget // 2])
    assert tokens_of(generate(runner, jobs, sampling)) == expected


def test_tokens_do_not_depend_on_the_batch_or_the_order():
    model = tiny.random_model()
    alone = tokens_of(generate(make_runner(model, max_batch_size=1), make_jobs()))
    assert tokens_of(generate(make_runner(model), make_jobs()[::-1])) == alone
    assert len({tuple(tokens) for tokens in alone.values()}) == len(alone)


def test_greedy_tokens_are_those_of_transformers_generate():
    model = tiny.random_model()
    for job in generate(make_runner(model), make_jobs(), Sampling()):
        ids, count = torch.tensor([job.prompt_ids]), job.budget
        made = model.generate(ids, max_new_tokens=count, do_sample=False, eos_token_id=None)
        assert job.tokens == made[0, ids.shape[1] :].tolist()


def rows_per_step(monkeypatch):
    """Return a list that gets the number of rows of every later step."""
    seen = []
    step = PaddedBatch.step

    def counting_step(batch, tokens):
        seen.append(len(tokens))
        return step(batch, tokens)

    monkeypatch.setattr(PaddedBatch, "step", counting_step)
    return seen


@pytest.mark.parametrize(
    ("limits", "most"),
    [
        ({"batch_size": 3}, 3),
        ({"max_batch_size": 5}, 5),
        ({"batch_size": 7, "max_batch_size": 2}, 2),
    ],
)
def test_batch_sizes_are_obeyed_and_no_step_is_spent_on_a_finished_row(limits, most, monkeypatch):
    runner = make_runner(tiny.random_model(), **limits)
    assert runner.mode == "batched"
    seen = rows_per_step(monkeypatch)
    jobs = generate(runner, make_jobs())
    assert max(seen) == most
    assert sum(seen) == sum(job.budget for job in jobs)


def test_the_automatic_batch_follows_from_free_memory(monkeypatch):
    runner = make_runner(tiny.random_model())
    (row,) = runner.row_bytes(1000).values()
    monkeypatch.setattr("lm_eval_uspace.model.memory.free_bytes", lambda _: 10.1 * row)
    fitting = rows_that_fit(runner.row_bytes)
    assert fitting(1000) == 7
    assert fitting(10**9) == 1
    assert fitting(100) > 20


def test_rows_that_outgrow_the_memory_wait_and_lose_nothing(monkeypatch):
    model = tiny.random_model("qwen3.5")
    runner = make_runner(model)
    expected = tokens_of(generate(runner, make_jobs()))
    monkeypatch.setattr(scheduler.Scheduler, "_planned_length", lambda _, job: job.cached_length)
    monkeypatch.setattr(decode, "memory_share", lambda _: lambda n: 0.1 if n < 33 else 0.5)
    seen = rows_per_step(monkeypatch)
    jobs = generate(runner, make_jobs())
    assert tokens_of(jobs) == expected
    assert any(before - after > 2 for before, after in zip(seen, seen[1:], strict=False))
    assert_exact(jobs, model)


@pytest.mark.parametrize("failing_call", [2, 9, 20])
def test_out_of_memory_means_fewer_rows_and_the_same_traces(failing_call, caplog):
    model = tiny.random_model("gemma3")
    runner = make_runner(model)
    expected = tokens_of(generate(runner, make_jobs()))
    calls = iter(range(10**6))

    def fail_once(*_):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError("CUDA out of memory")

    # In the middle of the stack, so that some layers have cached the token and some have not.
    with model.model.layers[1].register_forward_hook(fail_once):
        jobs = generate(runner, make_jobs())
    assert tokens_of(jobs) == expected
    assert "Out of memory" in caplog.text
    assert_exact(jobs, model)


def test_out_of_memory_with_one_row_is_a_clear_error(monkeypatch):
    runner = make_runner(tiny.random_model())
    assert runner.mode == "batched"

    def fail(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(PaddedBatch, "step", fail)
    with pytest.raises(UspaceError, match="single row.*parallelize"):
        generate(runner, make_jobs())


def test_a_model_that_batching_would_get_wrong_runs_alone_and_says_so(caplog):
    """BART's decoder takes positions from the cache's length, which padding changes."""
    config = hf.BartConfig(
        vocab_size=tiny.VOCAB, d_model=32, decoder_layers=4, encoder_layers=4, init_std=0.3,
        decoder_attention_heads=4, decoder_ffn_dim=32,
    )  # fmt: skip
    model = tiny.random_model(config)
    with caplog.at_level(logging.WARNING):
        runner = make_runner(model, {"final_norm_path": "identity"})
        jobs = generate(runner, make_jobs(4))
    assert "one row at a time" in caplog.text
    assert_exact(jobs, model)
    assert_exact(list(replay(runner, unread(jobs))), model)


@pytest.mark.parametrize("first", ["cpu", "disk"])
def test_a_model_that_accelerate_has_spread_records_exactly(first, tmp_path):
    model = tiny.random_model()
    places = {name: "disk" for name, _ in model.model.named_children() if name != "layers"}
    places |= {f"layers.{i}": first if i < 2 else "disk" for i in range(4)} | {"rotary_emb": "cpu"}
    places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "disk"}
    spread = dispatch_model(model, places, main_device="cpu", offload_dir=tmp_path)
    assert_exact(generate(make_runner(spread), make_jobs(4)), tiny.random_model())


def long_job(length, start=0):
    job = Job([1, 2, 3], RULES, length)
    job.push_all([(start + i) % 200 for i in range(length)])
    return job


def test_replay_packs_rows_and_never_holds_logits_for_more_than_a_chunk():
    model, logits, rows = tiny.random_model(), [], []
    runner, jobs = make_runner(model), [long_job(700 - 9 * i, i) for i in range(8)]
    model.lm_head.register_forward_hook(lambda _m, _i, out: logits.append(out.shape[:2].numel()))
    model.model.norm.register_forward_hook(lambda _m, _i, out: rows.append(len(out)))
    assert len(list(replay(runner, jobs))) == 8
    assert max(logits) == CHUNK_TOKENS
    assert max(rows) >= 4
    assert_exact(jobs, model)


@pytest.mark.parametrize("room", [300, 40])
def test_a_replay_that_runs_out_of_memory_takes_fewer_rows_then_shorter_chunks(room):
    model = tiny.random_model("gemma3")
    runner, jobs = make_runner(model), [long_job(100 + i, i) for i in range(7)]

    def refuse(_block, _inputs, output):
        if output.shape[:2].numel() > room:
            raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_hook(refuse):
        assert len(list(replay(runner, jobs))) == 7
    assert_exact(jobs, model)


def test_a_trace_that_never_fits_is_left_out_and_the_others_are_replayed(caplog):
    model = tiny.random_model()
    runner, (huge, small) = make_runner(model), (long_job(400), long_job(20))

    def refuse(_block, _args, kwargs):
        if kwargs["position_ids"].max() > 300:
            raise torch.OutOfMemoryError

    with model.model.layers[1].register_forward_pre_hook(refuse, with_kwargs=True):
        assert list(replay(runner, [huge, small])) == [small]
    assert "Out of memory on a single sequence of 403 tokens" in caplog.text
    assert not huge.has_all_signals
    assert_exact([small], model)


def test_a_capped_head_needs_no_further_forward_pass():
    model = tiny.random_model("gemma3")
    runner, states = make_runner(model), torch.randn(5, 32)
    expected = 3 * torch.tanh(model.lm_head(states) / 3)
    torch.testing.assert_close(runner.logits(states), expected)
    model.model.register_forward_hook(lambda *_: pytest.fail("the model ran"))
    runner.logits(states)


def test_a_head_that_is_scaled_in_an_unknown_way_is_still_exact():
    model = tiny.random_model(hf.GraniteConfig(**tiny.SHAPE, logits_scaling=3.0))
    runner = make_runner(model)
    assert_exact(list(replay(runner, unread(generate(runner, make_jobs())))), model)


def test_bfloat16_stays_close_to_the_plain_pass_and_leaves_the_model_as_it_was():
    model = tiny.random_model().bfloat16()
    for job in generate(make_runner(model), make_jobs()):
        tokens = job.tokens
        logprobs, _ = plain.forward(model, BLOCK, job.prompt_ids, tokens)
        np.testing.assert_allclose(
            job.logprob, plain.signals(logprobs, tokens)["logprob"], atol=0.2
        )
    assert not any("forward" in vars(module) for module in model.modules())


def test_a_soft_cap_is_applied_in_float32():
    model, raw = tiny.random_model("gemma3").bfloat16(), []
    runner = make_runner(model)
    with model.lm_head.register_forward_hook(lambda *call: raw.append(call[2])):
        logits = runner.forward(torch.tensor([[5, 6, 7]]), keep=3, use_cache=False)[0]
    assert raw[0].dtype == torch.bfloat16
    assert torch.equal(logits, torch.tanh(raw[0].float() / 3) * 3)


def test_a_masked_token_is_no_part_of_the_vocabulary():
    logits = torch.tensor([[0.0, 0.0, -np.inf], [1.0, 2.0, 3.0]])
    masked, whole = token_signals(logits, torch.tensor([0, 0]))
    half = np.log(0.5)
    # The uniform distribution over what is left has a self_certainty of 0.
    assert masked.tolist() == pytest.approx([half, 0.6931, -np.log(3), half], abs=1e-4)
    assert torch.allclose(whole, token_signals(logits[1:], torch.tensor([0]))[0])


def test_a_model_with_a_masked_vocabulary_decodes_without_cudnn_attention():
    model, seen = tiny.random_model(), set()

    def mask(_head, _inputs, logits):
        seen.add(torch.backends.cuda.cudnn_sdp_enabled())
        return logits.index_fill(-1, torch.tensor([logits.shape[-1] - 1]), -np.inf)

    model.lm_head.register_forward_hook(mask)
    runner = make_runner(model)
    seen.clear()
    assert {job.finish for job in generate(runner, make_jobs())} == {"length"}
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
