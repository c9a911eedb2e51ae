"""The engine that runs in this process, on a transformers model."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np
import torch

from lm_eval_uspace.engine.batch import LoneBatch, PaddedBatch, SharedPrefix
from lm_eval_uspace.engine.cache import can_join
from lm_eval_uspace.engine.decode import Decoder, RowLimit
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.memory import CacheSize, is_out_of_memory, rows_that_fit
from lm_eval_uspace.engine.network import Network
from lm_eval_uspace.engine.packing import PackedWeights
from lm_eval_uspace.engine.replay import replay
from lm_eval_uspace.engine.signals import Sampling, token_signals
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.models.transcript import Rules, Transcript

logger = logging.getLogger(__name__)

MOST_ROWS_CPU = 64
MOST_ROWS_ACCELERATOR = 256
SLOW_MODES = {
    "alone": "one row at a time",
    "uncached": "one row at a time and without a cache, which is very slow on long traces",
}
OnTokens = Callable[[int], None]


def _ignore(_count: int) -> None:
    pass


class LocalEngine:
    def __init__(
        self, network: Network, *, batch_size: int | None = None, max_batch_size: int | None = None
    ) -> None:
        self.network = network
        self.batch_size = batch_size
        self.max_batch_size = max_batch_size
        self.weights = PackedWeights(network.model)

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, on_tokens: OnTokens = _ignore
    ) -> Iterator[Job]:
        """Yield each job as it finishes, with its tokens and signals."""
        with self.weights.in_use():
            limit = self._limit() if self.mode == "batched" else RowLimit(1)
            yield from self._decoder(self.mode, jobs, sampling, limit, on_tokens).run(jobs)

    def replay(
        self,
        jobs: Sequence[Job],
        tokens_of: Callable[[Job], list[int]],
        on_tokens: OnTokens = _ignore,
    ) -> Iterator[Job]:
        """Record the signals of tokens that are already chosen, one job at a time."""
        prefix = SharedPrefix(self.network, [job.prompt_ids[:-1] for job in jobs])
        with self.weights.in_use():
            for job in jobs:
                job.forced = tokens_of(job)
                if not job.forced:
                    job.transcript.finish = "stop"
                elif self.mode == "batched":
                    replay(prefix, job)
                    on_tokens(len(job.transcript.tokens))
                else:
                    list(self.generate([job], Sampling(), on_tokens))
                yield job

    @cached_property
    def mode(self) -> str:
        """The fastest way to decode that gives the model's own plain forward pass, by trial."""
        reasons: list[str] = []
        for mode in ("batched", *SLOW_MODES):
            try:
                reason = self._disagreement(mode)
            except UspaceError:
                raise
            except Exception as error:  # An unknown architecture can fail in any way.
                if is_out_of_memory(error):
                    raise
                reason = f"{type(error).__name__}: {error}"
            if reason is None:
                if reasons:
                    logger.warning(
                        "Batched decoding does not work for this model (%s). It runs %s.",
                        reasons[0],
                        SLOW_MODES[mode],
                    )
                return mode
            reasons.append(reason)
        raise UspaceError(
            f"Decoding does not reproduce this model's own forward pass ({reasons[-1]}). If it "
            "runs in float16, set dtype=bfloat16 or dtype=float32."
        )

    def _limit(self) -> RowLimit:
        if self.batch_size:
            return RowLimit(min(self.batch_size, self.max_batch_size or self.batch_size))
        on_cpu = self.network.device.type == "cpu"
        most = self.max_batch_size or (MOST_ROWS_CPU if on_cpu else MOST_ROWS_ACCELERATOR)
        with torch.inference_mode():
            return RowLimit(most, rows_that_fit(CacheSize(self.network)))

    def _decoder(
        self,
        mode: str,
        jobs: Sequence[Job],
        sampling: Sampling,
        limit: RowLimit,
        on_tokens: OnTokens,
    ) -> Decoder:
        batch: PaddedBatch | LoneBatch
        if mode == "batched":
            batch = PaddedBatch(SharedPrefix(self.network, [job.prompt_ids for job in jobs]))
        else:
            batch = LoneBatch(self.network, use_cache=mode == "alone")
        return Decoder(self.network, batch, sampling, limit, on_tokens)

    @torch.inference_mode()
    def _disagreement(self, mode: str) -> str | None:
        """Three short rows that share a prefix, join late and leave early."""
        if mode == "batched" and not (
            self.network.cache_name and can_join(self.network.new_cache())
        ):
            return "its cache is of an unknown kind"
        random = np.random.default_rng(0)
        vocab_size = self.network.anatomy.vocab_size
        ids = random.integers(vocab_size // 100, vocab_size // 4, 40).tolist()
        rules = Rules(None, [], None)
        jobs = [
            Job(ids[:8] + ids[-own:], Transcript(rules, count), forced=ids[8 : 8 + count])
            for own, count in ((12, 2), (5, 6), (2, 5))
        ]
        limit = RowLimit(2 if mode == "batched" else 1)
        done = list(self._decoder(mode, jobs, Sampling(), limit, _ignore).run(jobs))
        if any(job.transcript.finish == "non_finite" for job in done):
            return "its logits are not finite"
        # Half precision rounds differently from batch to batch, so the bound only finds faults.
        bound = 0.01 if self.network.model.dtype == torch.float32 else 0.3
        gap = max(map(self._gap, done))
        return None if gap <= bound else f"log-probabilities differ by {gap:.2g}"

    def _gap(self, job: Job) -> float:
        tokens = job.transcript.tokens
        ids = torch.tensor([job.prompt_ids + tokens[:-1]])
        logits = self.network.forward(ids, keep=len(tokens), use_cache=False)[0][0]
        plain = token_signals(logits, torch.tensor(tokens, device=logits.device))[:, 0]
        return float(np.median(np.abs(plain.cpu().numpy() - job.logprob)))
