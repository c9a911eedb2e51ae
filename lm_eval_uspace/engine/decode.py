"""The decode loop: schedule, run the model, take the tokens. Logits are never kept."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.engine.batch import LoneBatch, PaddedBatch, SharedPrefix
from lm_eval_uspace.engine.cache import is_all_full
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.memory import free_unused, is_out_of_memory, rows_that_fit
from lm_eval_uspace.engine.network import Network
from lm_eval_uspace.engine.scheduler import Scheduler
from lm_eval_uspace.engine.signals import choose, token_signals
from lm_eval_uspace.models.generation import Sampling

MOST_ROWS_CPU = 64
MOST_ROWS_ACCELERATOR = 256


class Decoder:
    """Generates for the jobs, and records their signals as it goes."""

    def __init__(
        self,
        network: Network,
        jobs: Sequence[Job],
        sampling: Sampling,
        on_tokens: Callable[[int], object] = lambda _count: None,
        rows: int | None = None,
    ) -> None:
        """`rows` fixes the size of the batch, in place of the user's limits and the memory's."""
        self.network = network
        self.sampling = sampling
        self.on_tokens = on_tokens
        self.randoms: dict[Job, tuple[np.random.Generator, list[float]]] = {}
        prompts = defaultdict(list)
        for job in jobs:
            prompts[job.task].append(job.prompt_ids)
        # Tasks start one after the other, so only the latest one's prefix is kept in memory.
        self.prefix_of = lru_cache(maxsize=1)(lambda task: SharedPrefix(network, prompts[task]))
        self.batch: PaddedBatch | LoneBatch
        if network.mode == "batched":
            self.batch = PaddedBatch(network)
            self.scheduler = Scheduler(jobs, rows) if rows else _scheduler(network, jobs)
        else:
            self.batch = LoneBatch(network)
            self.scheduler = Scheduler(jobs, 1)

    def run(self) -> Iterator[Job]:
        """Yield each job as it finishes."""
        scheduler = self.scheduler
        with self.network.packed.in_use():
            while scheduler.running or scheduler.waiting:
                if not self._turn():
                    scheduler.out_of_memory()
                    self.batch.clear()
                    free_unused()
                while scheduler.finished:
                    self.randoms.pop(scheduler.finished[0], None)
                    yield scheduler.finished.popleft()

    @torch.inference_mode()
    def _turn(self) -> bool:
        """Returns False if memory ran out. Jobs change only after the tensors are computed."""
        scheduler = self.scheduler
        try:
            for group, room in scheduler.admit():
                self._prefill(group, room)
            self.batch.keep(scheduler.release())
            if scheduler.running:
                self._step(scheduler.running)
                self.batch.keep(scheduler.release())
                self.batch.keep(scheduler.make_room())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _prefill(self, jobs: list[Job], room: int) -> None:
        contexts = [job.prompt_ids + job.tokens[:-1] for job in jobs]
        logits = self.batch.add(contexts, self.prefix_of(jobs[0].task), room)
        for job, token, signals in zip(jobs, *self._choose(jobs, logits), strict=True):
            if not job.tokens:
                _take(job, token, signals)
                self.on_tokens(1)

    def _step(self, jobs: list[Job]) -> None:
        """Feed each job's latest token. One that has ended needs this step for its last state."""
        logits, states = self.batch.step([job.tokens[-1] for job in jobs])
        tokens, signals = self._choose(jobs, logits)
        coordinates = self.network.coordinates(states).tolist()
        self.on_tokens(sum(job.finish is None for job in jobs))
        for row, job in enumerate(jobs):
            fed = len(job.tokens) - 1
            job.coordinates.extend(coordinates[row])
            if not math.isfinite(sum(coordinates[row])):
                job.finish = "non_finite"
            if job.finish:
                job.done = True
            else:
                _take(job, tokens[row], signals[row])
            if job.readout == fed:
                job.state = states[row].cpu().numpy().copy()

    def _choose(self, jobs: list[Job], logits: Tensor) -> tuple[list[int], list[list[float]]]:
        uniforms = torch.tensor([self._uniform(job) for job in jobs], device=logits.device)
        tokens, signals = choose(logits, uniforms, self.sampling)
        if rows := [row for row, job in enumerate(jobs) if job.dictated]:
            tokens[rows] = tokens.new_tensor([jobs[row].dictated[0] for row in rows])
            signals[rows] = token_signals(logits[rows], tokens[rows])
        return tokens.tolist(), signals.tolist()

    def _uniform(self, job: Job) -> float:
        """Token t takes number t of the job's stream, however often the job has had to wait."""
        if job not in self.randoms:
            self.randoms[job] = np.random.Generator(np.random.PCG64(job.stream)), []
        random, drawn = self.randoms[job]
        drawn += random.random(len(job.tokens) + 1 - len(drawn), np.float32).tolist()
        return drawn[len(job.tokens)]


def _take(job: Job, token: int, signals: list[float]) -> None:
    if math.isfinite(sum(signals)):
        job.push(token)
        job.signals.extend(signals)
    else:
        job.finish, job.done = "non_finite", True


def _scheduler(network: Network, jobs: Sequence[Job]) -> Scheduler:
    usual = MOST_ROWS_CPU if network.device.type == "cpu" else MOST_ROWS_ACCELERATOR
    fitting = None if network.rows.fixed else rows_that_fit(network.row_bytes)
    return Scheduler(jobs, network.rows.most or usual, fitting, is_all_full(network.new_cache()))
