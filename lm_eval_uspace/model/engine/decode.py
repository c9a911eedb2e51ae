"""The decode loop: schedule, run the model, take the tokens. Logits are never kept."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.engine.batch import PaddedBatch, PagedBatch, SharedPrefix, SingleRowBatch
from lm_eval_uspace.model.engine.cache import is_all_full
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.scheduler import Scheduler, Share
from lm_eval_uspace.model.engine.signals import choose
from lm_eval_uspace.model.memory import free_unused, is_out_of_memory, memory_share, send_to_device
from lm_eval_uspace.store.settings import Sampling

MOST_ROWS_CPU = 128
MOST_ROWS_ACCELERATOR = 256
# An accelerator is given this many steps before any token is read back. A row that ends among
# them wastes the rest, which is little beside a trace of thousands.
STEPS_AT_ONCE = 8
# A step costs more in pages. So a padded batch stays while memory is ample, unless it is both
# longer than this and more than this share padding.
LONGEST_PADDED, MOST_PADDING = 512, 0.25
Shares = tuple[Share | None, Share | None]


class Decoder:
    """Generates for the jobs, and records their signals as it goes."""

    def __init__(
        self,
        runner: ModelRunner,
        jobs: Sequence[Job],
        sampling: Sampling,
        on_tokens: Callable[[int], object] = lambda _count: None,
        rows: int | None = None,
        page: int = 0,
        padded_first: bool = False,
    ) -> None:
        """`rows` fixes the size of the batch, in place of the user's limits and the memory's.

        With `page`, the cache lies in pages of that many tokens. `choose_page` says whether it may.
        With `padded_first`, it does so only from when that pays.
        """
        self.runner = runner
        self.sampling = sampling
        self.on_tokens = on_tokens
        self.randoms: dict[Job, tuple[np.random.Generator, list[float]]] = {}
        prompts = defaultdict(list)
        for job in jobs:
            prompts[job.task].append(job.prompt_ids)
        # Tasks start one after the other, so only the latest one's prefix is kept in memory.
        self.prefix_of = lru_cache(maxsize=1)(lambda task: SharedPrefix(runner, prompts[task]))
        self.batch: PaddedBatch | SingleRowBatch
        self.later: tuple[PagedBatch, Shares] | None = None
        if runner.mode == "batched":
            self.batch = PaddedBatch(runner)
            self.scheduler = Scheduler(jobs, rows) if rows else _scheduler(runner, jobs)
            if page:
                is_fixed = self.scheduler.padded_share is None
                shares = (None, None) if is_fixed else _paged_shares(runner)
                self.later = PagedBatch(runner, page), shares
                if not padded_first:
                    self._start_paging()
        else:
            self.batch = SingleRowBatch(runner)
            self.scheduler = Scheduler(jobs, 1)
        runs_ahead = runner.mode == "batched" and runner.device.type != "cpu"
        self.steps_at_once = STEPS_AT_ONCE if runs_ahead else 1

    def run(self) -> Iterator[Job]:
        """Yield each job as it finishes."""
        scheduler = self.scheduler
        with self.runner.packed.in_use():
            while scheduler.running or scheduler.waiting:
                if self.later and self._pages_pay():
                    self._start_paging()
                if not self._turn():
                    scheduler.out_of_memory()
                    self.batch.clear()
                    free_unused()
                while scheduler.finished:
                    self.randoms.pop(scheduler.finished[0], None)
                    yield scheduler.finished.popleft()

    def _pages_pay(self) -> bool:
        lengths = [job.cached for job in self.scheduler.running]
        width = max(lengths, default=0)
        is_ragged = sum(lengths) < (1 - MOST_PADDING) * width * len(lengths)
        return (width > LONGEST_PADDED and is_ragged) or self.scheduler.lacks_memory()

    def _start_paging(self) -> None:
        """The rows are prefilled again, since memory may not hold their cache twice."""
        assert self.later
        self.batch.clear()
        self.batch, (self.scheduler.padded_share, self.scheduler.own_share) = self.later
        self.later = None
        self.scheduler.restart()

    @torch.inference_mode()
    def _turn(self) -> bool:
        """Returns False if memory ran out. Jobs change only after the tensors are computed."""
        scheduler = self.scheduler
        try:
            for group, room in scheduler.admit():
                self._prefill(group, room)
            self.batch.keep(scheduler.release())
            if scheduler.running:
                self._steps(scheduler.running)
                self.batch.keep(scheduler.release())
                self.batch.keep(scheduler.make_room())
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _prefill(self, jobs: list[Job], room: int) -> None:
        logits = self.batch.add(jobs, self.prefix_of(jobs[0].task), room)
        tokens, signals = self._choose(jobs, logits, 0)
        for job, token, own in zip(jobs, tokens.tolist(), signals.tolist(), strict=True):
            if not job.tokens:
                _take(job, token, own)
                self.on_tokens(1)

    def _steps(self, jobs: list[Job]) -> None:
        count = min(self.steps_at_once, *(job.steps_ahead for job in jobs))
        tokens, signals, coordinates, states = zip(*self.run_ahead(jobs, count), strict=True)
        steps = [torch.stack(tensors).tolist() for tensors in (tokens, signals, coordinates)]
        readouts = {}
        for step in range(count):
            self.on_tokens(sum(job.finish is None for job in jobs))
            for row, job in enumerate(jobs):
                if not job.done and _advance(job, *(values[step][row] for values in steps)):
                    readouts[job] = states[step][row]
        if readouts:
            on_host = torch.stack(list(readouts.values())).cpu().numpy()
            for job, state in zip(readouts, on_host, strict=True):
                job.state = state.copy()

    def run_ahead(self, jobs: list[Job], count: int) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Each step's tokens, signals, coordinates and states. Nothing is read from the device."""
        tokens, steps = torch.tensor([job.tokens[-1] for job in jobs]), []
        for ahead in range(count):
            logits, states = self.batch.step(tokens)
            tokens, signals = self._choose(jobs, logits, ahead)
            steps.append((tokens, signals, self.runner.coordinates(states), states))
        return steps

    def _choose(self, jobs: list[Job], logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        """For the place that lies `ahead` tokens after each job's next."""
        uniforms = torch.tensor([self._uniform(job, len(job.tokens) + ahead) for job in jobs])
        given = [job.dictated[ahead] if ahead < len(job.dictated) else -1 for job in jobs]
        dictated = send_to_device(torch.tensor(given), logits.device) if max(given) >= 0 else None
        return choose(logits, send_to_device(uniforms, logits.device), self.sampling, dictated)

    def _uniform(self, job: Job, place: int) -> float:
        """Token t takes number t of the job's stream, however often the job has had to wait."""
        if job not in self.randoms:
            self.randoms[job] = np.random.Generator(np.random.PCG64(job.stream)), []
        random, drawn = self.randoms[job]
        drawn += random.random(max(0, place + 1 - len(drawn)), np.float32).tolist()
        return drawn[place]


def _advance(job: Job, token: int, signals: list[float], coordinates: list[float]) -> bool:
    """The job's latest token has been fed, as even its last must be. Is that its read-out?"""
    fed = len(job.tokens) - 1
    job.coordinates.extend(coordinates)
    if not math.isfinite(sum(coordinates)):
        job.finish = "non_finite"
    if job.finish:
        job.done = True
    else:
        _take(job, token, signals)
    return job.readout == fed


def _take(job: Job, token: int, signals: list[float]) -> None:
    if math.isfinite(sum(signals)):
        job.push(token)
        job.signals.extend(signals)
    else:
        job.finish, job.done = "non_finite", True


def most_rows(runner: ModelRunner) -> int:
    usual = MOST_ROWS_CPU if runner.device.type == "cpu" else MOST_ROWS_ACCELERATOR
    return runner.rows.most or usual


def _scheduler(runner: ModelRunner, jobs: Sequence[Job]) -> Scheduler:
    share = None if runner.rows.fixed else memory_share(runner.row_bytes)
    return Scheduler(jobs, most_rows(runner), share, may_pad=is_all_full(runner.new_cache()))


def _paged_shares(runner: ModelRunner) -> Shares:
    return memory_share(partial(runner.row_bytes, paged=True)), memory_share(runner.page_bytes)
