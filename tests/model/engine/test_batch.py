"""The tokens that a batch's prompts share."""

import random

import pytest

from lm_eval_uspace.model.engine.batch import SHORTEST_PREFIX, SharedPrefix

START = list(range(SHORTEST_PREFIX))


@pytest.mark.parametrize(
    ("prompts", "shared"),
    [
        ([], []),
        ([[*START, 1, 2]], []),
        ([[*START, 1], [*START, 1]], START),
        ([[*START, 1, 2], (*START, 1, 3, 4)], [*START, 1]),
        ([START, [*START, 1]], []),
    ],
)
def test_a_prefix_leaves_each_prompt_its_last_token_and_is_worth_a_pass(prompts, shared):
    assert SharedPrefix(None, prompts).ids == shared


def test_the_prefix_is_the_longest_start_of_all_prompts():
    rng = random.Random(0)
    for _ in range(200):
        count = rng.randint(2, 4)
        prompts = [START + rng.choices([0, 1], [9, 1], k=rng.randint(1, 9)) for _ in range(count)]
        sizes = range(min(len(prompt) for prompt in prompts))
        longest = max(size for size in sizes if len({tuple(ids[:size]) for ids in prompts}) == 1)
        assert SharedPrefix(None, prompts).ids == prompts[0][:longest]
