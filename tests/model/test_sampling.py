import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.model.engine.signals import choose_tokens, fast_topk
from lm_eval_uspace.store.settings import Sampling


@pytest.mark.parametrize("size", [50, 5120, 20_001])
def test_largest_is_topk(size):
    values = torch.randn(7, size, generator=torch.Generator().manual_seed(size))
    values[0, -1] = 9  # In the remainder, after the last whole group.
    top, ids = fast_topk(values, 20)
    assert torch.equal(top, values.topk(20).values)
    assert torch.equal(values.gather(1, ids), top)


@pytest.mark.parametrize(
    ("sampling", "spread"),
    [
        (Sampling(1.0), 3),
        (Sampling(0.6, 0.95), 4),
        (Sampling(1.3, 0.9), 0.5),  # A nucleus wider than the first guess.
        (Sampling(1.0, 0.95, 20), 2),
        (Sampling(0.7, 1.0, 5), 1),
        (Sampling(1.0, 0.5, 900), 1),
    ],
)
def test_tokens_follow_the_distribution_that_transformers_samples_from(sampling, spread):
    logits = spread * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(sampling.temperature)(None, logits)
    warped = TopKLogitsWarper(sampling.top_k or 600)(None, warped)
    expected = TopPLogitsWarper(sampling.top_p)(None, warped).softmax(-1)[0]
    count = 4000
    tokens, signals = choose_tokens(logits.expand(count, -1), torch.arange(count) / count, sampling)
    shares = torch.bincount(tokens, minlength=600) / count
    assert (shares - expected).abs().max() < 1.5 / count
    assert not shares[expected == 0].any()
    torch.testing.assert_close(signals[:, 0], logits.log_softmax(-1)[0, tokens])


def test_greedy_takes_the_lowest_id_of_a_tie():
    logits = torch.zeros(1, 9000)
    logits[0, [8000, 70, 4000]] = 5
    assert choose_tokens(logits, torch.zeros(1), Sampling())[0].item() == 70


def test_a_stream_depends_on_seed_task_and_id():
    keys = [(1, "a", "x"), (2, "a", "x"), (1, "b", "x"), (1, "a", "y"), (1, "a", "x", 1)]
    assert len({random_stream_seed(*key) for key in keys}) == len(keys)
