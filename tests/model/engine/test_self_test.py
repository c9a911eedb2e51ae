"""The self-tests pass a sound engine whatever its rounding, and catch planted faults."""

import pytest
import tiny
import torch
from engines import make_runner

from lm_eval_uspace import load_model
from lm_eval_uspace.model.engine import self_test
from lm_eval_uspace.model.engine.batch import SharedPrefix
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PageIndex
from lm_eval_uspace.model.engine.runner import ModelRunner

LONG_JOBS = [Job([1, 2], self_test.NEVER_STOP, 600)]
in_both_precisions = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.mark.slow
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_rounding_in_bfloat16_is_no_reason_to_fall_back(family):
    runner = make_runner(tiny.random_model(family).bfloat16())
    assert runner.mode == "batched"
    assert runner.can_batch_forced_passes


def test_a_model_that_rounds_coarsely_is_held_against_its_own_noise(monkeypatch):
    model = tiny.random_model("qwen3.5").bfloat16()
    model.lm_head.weight.data *= 400  # Logits in the hundreds, which bfloat16 rounds coarsely.
    gaps = []
    measure = self_test._gap

    def recording_gap(first, second):
        gaps.append(measure(first, second))
        return gaps[-1]

    monkeypatch.setattr(self_test, "_gap", recording_gap)
    assert make_runner(model).mode == "batched"
    assert gaps[0] > 0.3


@pytest.mark.parametrize(("gap", "passes"), [(0.015, True), (0.02, False)])
def test_one_rounding_step_of_the_logits_passes_even_if_no_noise_shows(gap, passes, monkeypatch):
    runner = make_runner(tiny.random_model("mistral").bfloat16())
    jobs = self_test._decoding_trial(runner)
    # These top logits lie between 2 and 4, where bfloat16's numbers are 1/64 apart.
    assert 2 <= self_test._plain_logits(runner, jobs[0]).amax(-1).median() < 4
    gap_then_noise = iter([gap, 0.002])
    monkeypatch.setattr(self_test, "_gap", lambda *_signals: next(gap_then_noise))
    assert (self_test._compare_with_plain_pass(runner, jobs) is None) == passes


def attend_to_padding(inputs):
    inputs["attention_mask"] = torch.ones_like(inputs["attention_mask"])


def count_padding_as_positions(inputs):
    inputs["position_ids"] = inputs["position_ids"].max().expand_as(inputs["position_ids"])


@pytest.mark.slow
@in_both_precisions
@pytest.mark.parametrize("fault", [attend_to_padding, count_padding_as_positions])
def test_a_fault_in_padded_decoding_is_caught(fault, dtype, monkeypatch, caplog):
    forward = ModelRunner.forward

    def faulty_forward(runner, ids, **inputs):
        if "attention_mask" in inputs and ids.shape[1] == 1:
            fault(inputs)
        return forward(runner, ids, **inputs)

    monkeypatch.setattr(ModelRunner, "forward", faulty_forward)
    assert make_runner(tiny.random_model().to(dtype)).mode == "alone"
    assert "from rounding alone" in caplog.text


@pytest.mark.slow
@in_both_precisions
def test_a_fault_in_pages_is_caught(dtype, monkeypatch):
    model = tiny.random_model().to(dtype)
    assert self_test.choose_page_size(make_runner(model), LONG_JOBS) > 0
    attend = PageIndex.attend

    def attend_to_shifted_values(index, query, keys, values, *rest):
        return attend(index, query, keys, values.roll(1, dims=2), *rest)

    monkeypatch.setattr(PageIndex, "attend", attend_to_shifted_values)
    assert self_test.choose_page_size(make_runner(model), LONG_JOBS) == 0


@pytest.mark.slow
@in_both_precisions
def test_a_fault_in_batched_reading_is_caught(dtype, monkeypatch, caplog):
    new_cache = SharedPrefix.new_cache

    def cache_without_values(prefix, *args, **options):
        cache = new_cache(prefix, *args, **options)
        cache.layers[0].values.zero_()
        return cache

    monkeypatch.setattr(SharedPrefix, "new_cache", cache_without_values)
    assert not make_runner(tiny.random_model().to(dtype)).can_batch_forced_passes
    assert "cannot be read in batches (log-probabilities differ" in caplog.text


def test_the_trial_is_a_real_prompt_with_the_models_own_tokens(random_thinker):
    runner = load_model(random_thinker, lens="off").source.recorder.forced_runner
    self_test.choose_decoding_mode(runner)
    for job in self_test._decoding_trial(runner) + self_test._reading_trial(runner):
        prompt = tiny.tokenizer().decode(job.prompt_ids)
        assert prompt.startswith("<bos><user>Answer")
        assert prompt.endswith("?<eos><assistant><think>")
        greedy = runner.model.generate(
            torch.tensor([job.prompt_ids]), max_new_tokens=job.budget, eos_token_id=None
        )
        assert job.tokens == greedy[0, len(job.prompt_ids) :].tolist()
