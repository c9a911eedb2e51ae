"""The engine on a tiny model, without a recorder."""

import numpy as np
import torch

from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_reading
from lm_eval_uspace.model.options import ModelOptions, RowLimit
from lm_eval_uspace.store.settings import Sampling

BLOCK = 2
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 4)))[0]
SAMPLING = Sampling(1.0, 0.95, 0)


def network_of(model, options=None, **limits):
    runner = ModelRunner(
        model, ModelOptions(**{"block": BLOCK, **(options or {})}), RowLimit.of(limits)
    )
    runner.basis = torch.tensor(BASIS, dtype=torch.float32)
    choose_mode(runner)
    choose_reading(runner)
    return runner


def generate(runner, jobs, sampling=SAMPLING, page=0, steps_at_once=1):
    decoder = Decoder(runner, jobs, sampling, page=page)
    decoder.steps_at_once = steps_at_once
    return list(decoder.run())


def small_chunks(monkeypatch, size):
    for module in ("batch", "forced"):
        monkeypatch.setattr(f"lm_eval_uspace.model.engine.{module}.CHUNK_TOKENS", size)
