"""Find by trial the fastest ways to decode and to read that equal a plain forward pass."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from lm_eval_uspace.model.engine.cache import can_join
from lm_eval_uspace.model.engine.decode import LONGEST_PADDED, Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PAGE_TOKENS
from lm_eval_uspace.model.engine.replay import replay
from lm_eval_uspace.model.engine.runner import Mode, ModelRunner
from lm_eval_uspace.model.engine.signals import token_signals
from lm_eval_uspace.model.memory import is_out_of_memory
from lm_eval_uspace.model.transcript import StopRules
from lm_eval_uspace.store.settings import Sampling
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

# Pages cannot pay where prompts alone fill this share of the longest row, as few-shot prompts do.
FULL_ENOUGH = 0.5
TRIAL_PAGE = 8
_RULES = StopRules(None, [], None)
MODES: dict[Mode, str] = {
    "batched": "in batches",
    "alone": "one row at a time",
    "uncached": "one row at a time and without a cache, which is very slow on long traces",
}


def choose_mode(runner: ModelRunner) -> None:
    """Set `network.mode` unless it is set, and warn if it is a slow one."""
    if runner.mode:
        return
    reasons: list[str] = []
    for mode, words in MODES.items():
        runner.mode = mode
        try:
            reason = _disagreement(runner, _decode, batched=mode == "batched")
        finally:
            runner.mode = None  # Ctrl-C must not leave an untried mode in place.
        if reason is None:
            runner.mode = mode
            if reasons:
                message = "Batched decoding does not work for this model (%s). It runs %s."
                logger.warning(message, reasons[0], words)
            return
        reasons.append(reason)
    raise UspaceError(
        f"Decoding does not reproduce this model's own forward pass ({reasons[-1]}). If it "
        "runs in float16, set dtype=bfloat16 or dtype=float32."
    )


def choose_page(runner: ModelRunner, jobs: Sequence[Job]) -> int:
    """The size of the pages in which these jobs may be decoded, or 0 to keep them padded."""
    longest = max(len(job.prompt_ids) + job.budget for job in jobs)
    prompt = np.mean([len(job.prompt_ids) for job in jobs])
    has_little_padding = longest <= LONGEST_PADDED or prompt >= FULL_ENOUGH * longest
    if runner.mode != "batched" or has_little_padding or not runner.page_bytes(1):
        return 0
    if runner.can_page is None:
        reason: str | None = "it does not use attn_implementation=sdpa"
        if runner.model.config.get_text_config()._attn_implementation == "sdpa":
            reason = _disagreement(runner, partial(_decode, page=TRIAL_PAGE), batched=True)
        runner.can_page = reason is None
        if reason:
            logger.info("Rows are padded to the longest, as pages fail this model (%s).", reason)
    return PAGE_TOKENS if runner.can_page else 0


def choose_reading(runner: ModelRunner) -> None:
    """Set `network.reads_in_batches` unless it is set. Without, rows are read whole and alone."""
    if runner.reads_in_batches is not None:
        return
    runner.reads_in_batches = True
    try:
        reason = _disagreement(runner, _read, batched=True)
    finally:
        runner.reads_in_batches = None
    runner.reads_in_batches = reason is None
    if reason:
        logger.warning("This model cannot be read in batches (%s), only a row at a time.", reason)


def _decode(runner: ModelRunner, ids: list[int], page: int = 0) -> list[Job]:
    """Three short rows that share a prefix, join late and leave early."""
    jobs = []
    for own, count in ((12, 2), (5, 6), (2, 5)):
        jobs.append(Job(ids[:8] + ids[-own:], _RULES, count))
        jobs[-1].dictated = ids[8 : 8 + count]
    return list(Decoder(runner, jobs, Sampling(), rows=2, page=page).run())


def _read(runner: ModelRunner, ids: list[int]) -> list[Job]:
    """Two rows that share a prefix, of which one is padded."""
    jobs = [Job(ids[:8] + ids[-own:], _RULES, 8) for own in (12, 11)]
    for job in jobs:
        job.push_all(ids[8:16])
    return list(replay(runner, jobs))


def _disagreement(
    runner: ModelRunner, record: Callable[[ModelRunner, list[int]], list[Job]], *, batched: bool
) -> str | None:
    """Why the jobs that `record` gives are not as a plain forward pass has them, if so."""
    vocab_size = runner.architecture.vocab_size
    ids = np.random.default_rng(0).integers(vocab_size // 100, vocab_size // 4, 40).tolist()
    steering, runner.steering = runner.steering, None  # The plain pass has none.
    try:
        if batched and not (runner.cache_name and can_join(runner.new_cache())):
            return "its cache is of an unknown kind"
        done = record(runner, ids)
        if any(job.finish == "non_finite" for job in done):
            return "its logits are not finite"
        gap = _largest_gap(runner, done)
    except Exception as error:  # An unknown architecture can fail in any way.
        if isinstance(error, UspaceError) or is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        runner.steering = steering
    # Half precision rounds differently from batch to batch, so the bound only finds faults.
    bound = 0.01 if runner.model.dtype == torch.float32 else 0.3
    return None if gap <= bound else f"log-probabilities differ by {gap:.2g}"


@torch.inference_mode()
def _largest_gap(runner: ModelRunner, jobs: list[Job]) -> float:
    """The plain pass has no cache and no mask. Its padding is on the right, where none looks."""
    rows = [job.prompt_ids + job.tokens for job in jobs]
    width = max(map(len, rows))
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows])
    gaps = []
    for job, logits in zip(jobs, runner.forward(ids, keep=width, use_cache=False)[0], strict=True):
        own = logits[len(job.prompt_ids) - 1 :][: len(job.tokens)]
        plain = token_signals(own, torch.tensor(job.tokens, device=own.device))[:, 0]
        gaps.append(np.median(np.abs(plain.cpu().numpy() - job.logprob)))
    return float(np.max(gaps))
