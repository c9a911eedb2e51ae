"""The engine on a tiny model, without a recorder."""

import numpy as np
import torch

from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_decoding_mode, choose_forced_pass_mode
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.store.settings import Sampling

BLOCK = 2
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 4)))[0]
SAMPLING = Sampling(1.0, 0.95, 0)


def make_runner(model, options=None, **limits):
    """Wrap a model in a `ModelRunner` with `BASIS`, and run the self-tests on it."""
    options = {"block": BLOCK} | (options or {})
    runner = ModelRunner(model, ModelOptions(**options), RowLimit.from_args(limits))
    runner.basis = torch.tensor(BASIS, dtype=torch.float32)
    choose_decoding_mode(runner)
    choose_forced_pass_mode(runner)
    return runner


def generate(runner, jobs, sampling=SAMPLING, page=0, steps_at_once=1):
    """Decode the jobs, and return them in the order in which they finished."""
    decoder = Decoder(runner, jobs, sampling, page=page)
    decoder.steps_at_once = steps_at_once
    return list(decoder.run())


def small_chunks(monkeypatch, size):
    """Make the engine feed `size` positions at a time, so that short rows span several chunks."""
    for module in ("batch", "forced"):
        monkeypatch.setattr(f"lm_eval_uspace.model.engine.{module}.CHUNK_TOKENS", size)
