"""Find by trial the fastest way to decode that gives the model's own plain forward pass."""

import logging

import numpy as np
import torch

from lm_eval_uspace.engine.cache import can_join
from lm_eval_uspace.engine.decode import Decoder
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.memory import is_out_of_memory
from lm_eval_uspace.engine.network import Mode, Network
from lm_eval_uspace.engine.signals import token_signals
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.models.generation import Sampling
from lm_eval_uspace.models.transcript import Rules

logger = logging.getLogger(__name__)

MODES: dict[Mode, str] = {
    "batched": "in batches",
    "alone": "one row at a time",
    "uncached": "one row at a time and without a cache, which is very slow on long traces",
}


def choose_mode(network: Network) -> None:
    """Set `network.mode`, and warn if it is a slow one."""
    reasons: list[str] = []
    for mode, words in MODES.items():
        network.mode = mode
        try:
            reason = _disagreement(network)
        except Exception as error:  # An unknown architecture can fail in any way.
            if isinstance(error, UspaceError) or is_out_of_memory(error):
                raise
            reason = f"{type(error).__name__}: {error}"
        if reason is None:
            if reasons:
                message = "Batched decoding does not work for this model (%s). It runs %s."
                logger.warning(message, reasons[0], words)
            return
        reasons.append(reason)
    raise UspaceError(
        f"Decoding does not reproduce this model's own forward pass ({reasons[-1]}). If it "
        "runs in float16, set dtype=bfloat16 or dtype=float32."
    )


def _disagreement(network: Network) -> str | None:
    """Three short rows that share a prefix, join late and leave early."""
    if network.mode == "batched" and not (network.cache_name and can_join(network.new_cache())):
        return "its cache is of an unknown kind"
    vocab_size = network.anatomy.vocab_size
    ids = np.random.default_rng(0).integers(vocab_size // 100, vocab_size // 4, 40).tolist()
    jobs = []
    for own, count in ((12, 2), (5, 6), (2, 5)):
        jobs.append(Job(ids[:8] + ids[-own:], Rules(None, [], None), count))
        jobs[-1].dictated = ids[8 : 8 + count]
    done = list(Decoder(network, jobs, Sampling(), rows=2).run())
    if any(job.finish == "non_finite" for job in done):
        return "its logits are not finite"
    # Half precision rounds differently from batch to batch, so the bound only finds faults.
    bound = 0.01 if network.model.dtype == torch.float32 else 0.3
    gap = max(_gap(network, job) for job in done)
    return None if gap <= bound else f"log-probabilities differ by {gap:.2g}"


@torch.inference_mode()
def _gap(network: Network, job: Job) -> float:
    ids = torch.tensor([job.prompt_ids + job.tokens[:-1]])
    logits = network.forward(ids, keep=len(job.tokens), use_cache=False)[0][0]
    plain = token_signals(logits, torch.tensor(job.tokens, device=logits.device))[:, 0]
    return float(np.median(np.abs(plain.cpu().numpy() - job.logprob)))
