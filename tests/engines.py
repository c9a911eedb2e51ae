"""The engine on a tiny model, without a recorder."""

import numpy as np
import torch

from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.network import Network
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_reading
from lm_eval_uspace.model.options import Options, RowLimit
from lm_eval_uspace.store.settings import Sampling

BLOCK = 2
BASIS = np.linalg.qr(np.random.default_rng(0).normal(size=(32, 4)))[0]
SAMPLING = Sampling(1.0, 0.95, 0)


def network_of(model, options=None, **limits):
    network = Network(model, Options(**{"block": BLOCK, **(options or {})}), RowLimit.of(limits))
    network.basis = torch.tensor(BASIS, dtype=torch.float32)
    choose_mode(network)
    choose_reading(network)
    return network


def generate(network, jobs, sampling=SAMPLING, page=0, steps_at_once=1):
    decoder = Decoder(network, jobs, sampling, page=page)
    decoder.steps_at_once = steps_at_once
    return list(decoder.run())


def small_chunks(monkeypatch, size):
    for module in ("batch", "forced"):
        monkeypatch.setattr(f"lm_eval_uspace.model.engine.{module}.CHUNK_TOKENS", size)
