"""The size of a cache."""

import math

import torch
from transformers import DynamicCache

from lm_eval_uspace.model.engine.cache import bytes_per_token
from lm_eval_uspace.model.engine.pages import PagedLayer, Pages


def test_a_token_is_measured_in_the_layers_that_are_not_paged():
    cache = DynamicCache()
    keys = torch.zeros(1, 2, 3, 4)  # A token has 2 heads of 4 floats, or 32 bytes.
    for block in range(2):
        cache.update(keys, keys, block)
    assert bytes_per_token(cache) == {(keys.device, math.inf): 128}
    cache.layers[0] = PagedLayer(cache.layers[0], Pages(4))
    assert bytes_per_token(cache) == {(keys.device, math.inf): 64}
