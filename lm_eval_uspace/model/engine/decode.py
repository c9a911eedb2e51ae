"""The decode loop, which generates tokens for many jobs at once and records their signals.

Each iteration (a *turn*) asks the `Scheduler` which jobs start, prefills their rows of the batch,
runs a few steps for all rows, and removes the jobs that are done. Logits are never kept.

A *prefill* is the forward pass that fills a row's key-value cache from its tokens so far. The cache
is either *padded* to the longest row, or kept in *pages* of a few tokens, which need no padding.

A *step* feeds each job's latest token to the model, and has two results. The hidden state gives the
coordinates of the token that was fed. The logits give the next token and its signals. So a job's
coordinates lag one token behind, and even its last token must be fed before the job is done.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.model.engine.batch import PaddedBatch, PagedBatch, SharedPrefix, SingleRowBatch
from lm_eval_uspace.model.engine.cache import has_only_full_layers
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.runner import ModelRunner
from lm_eval_uspace.model.engine.scheduler import MemoryShare, Scheduler
from lm_eval_uspace.model.engine.signals import NOT_FORCED, choose_tokens
from lm_eval_uspace.model.memory import (
    free_unused_memory,
    is_out_of_memory,
    memory_share,
    send_to_device,
)
from lm_eval_uspace.store.settings import Sampling

# The most rows in a batch, unless the user sets a limit.
MAX_ROWS_CPU = 128
MAX_ROWS_ACCELERATOR = 256
# An accelerator runs this many steps before their tokens are copied to the CPU, since each copy has
# to wait for the device. If an answer ends part-way, its remaining steps are wasted. That costs
# little in an answer of thousands of tokens.
STEPS_AT_ONCE = 8
# A step is slower with a paged cache than with a padded one. So a padded batch moves to pages only
# if memory is short, or if its longest row exceeds LONGEST_PADDED tokens and padding makes up more
# than MAX_PADDING of the cache.
LONGEST_PADDED = 512
MAX_PADDING = 0.25


class Step(NamedTuple):
    """The results of one step for all rows, still on the model's device."""

    tokens: Tensor
    """[rows] The tokens that were chosen."""
    signals: Tensor
    """[rows, 4] The chosen token's log-probability, the entropy, the mean log-probability of the
    whole vocabulary, and the mean log-probability of the likeliest tokens."""
    coordinates: Tensor
    """[rows, 4] The coordinates of the tokens that were fed."""
    states: Tensor
    """[rows, hidden size] The read-out block's output at the tokens that were fed."""


class PagingPlan(NamedTuple):
    """The batch that takes over when the cache moves to pages, and the memory that its rows need.

    A row then needs memory both in its pages and outside them. Each `MemoryShare` is a function
    from a row's length to the fraction of the usable memory that it needs. Both are None if the
    batch size is fixed, since memory is then not checked.
    """

    batch: PagedBatch
    share_outside_pages: MemoryShare | None = None
    """The memory for a row's logits, and for layers that stay padded, such as sliding windows."""
    share_in_pages: MemoryShare | None = None
    """The memory for a row's pages, which hold the cache of the full-attention layers."""


class UniformStream:
    """A job's own sequence of random numbers in [0, 1), which can be read in any order.

    Token t is drawn with number t. So the tokens do not depend on the batch, nor on how often the
    job had to wait or a step had to be repeated.
    """

    def __init__(self, seed: int) -> None:
        self._generator = np.random.Generator(np.random.PCG64(seed))
        self._drawn: list[float] = []

    def at(self, position: int) -> float:
        """Return the number at a position, drawing up to it if need be."""
        missing = position + 1 - len(self._drawn)
        if missing > 0:
            self._drawn += self._generator.random(missing, np.float32).tolist()
        return self._drawn[position]


class Decoder:
    """Generates tokens for a list of jobs, and records their signals as it goes.

    Args:
        runner: The model. `runner.mode` must be set already, which `self_test.py` does by trying
            the model out. In any mode but "batched", the jobs run one at a time.
        jobs: The jobs, in the order in which they should start. Some may have tokens already.
        sampling: How tokens are drawn.
        on_tokens: Called with the number of new tokens, to show progress.
        rows: A fixed batch size that overrides the user's settings, as the self-test needs. If
            None, the user's settings in `runner.rows` and the free memory set the size.
        page: The number of tokens in a page. If 0, the cache stays padded.
        padded_first: Whether to start padded, and move to pages only when padding wastes too much
            or memory is short. It has no effect if `page` is 0.
    """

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
        self.runner = runner
        self.sampling = sampling
        self.on_tokens = on_tokens
        self.uniform_streams: dict[Job, UniformStream] = {}
        self.prefix_of_task = _prefix_lookup(runner, jobs)
        self.paging_plan: PagingPlan | None = None
        """Set while the batch is padded but may still move to pages."""
        self.batch: PaddedBatch | SingleRowBatch
        if runner.mode == "batched":
            self.batch = PaddedBatch(runner)
            self.scheduler = Scheduler(jobs, rows) if rows else _make_scheduler(runner, jobs)
            if page:
                self.paging_plan = self._plan_paging(page)
                if not padded_first:
                    self._start_paging()
        else:
            self.batch = SingleRowBatch(runner)
            self.scheduler = Scheduler(jobs, max_rows=1)
        is_batched_on_accelerator = runner.mode == "batched" and runner.device.type != "cpu"
        self.steps_at_once = STEPS_AT_ONCE if is_batched_on_accelerator else 1

    def run(self) -> Iterator[Job]:
        """Yield each job as it finishes. If memory runs out, go on with fewer rows."""
        scheduler = self.scheduler
        # `packed_weights` swaps in faster linear layers on a CPU.
        with self.runner.packed_weights.activated():
            while scheduler.running or scheduler.waiting:
                if self.paging_plan and self._should_move_to_pages():
                    self._start_paging()
                had_enough_memory = self._turn()
                if not had_enough_memory:
                    # This sends the running jobs back to wait, so their cache can be dropped.
                    scheduler.shrink_after_out_of_memory()
                    self.batch.clear()
                    free_unused_memory()
                while scheduler.finished:
                    job = scheduler.finished.popleft()
                    self.uniform_streams.pop(job, None)
                    yield job

    def _plan_paging(self, page: int) -> PagingPlan:
        """Prepare the move to pages. This measures the available memory before a cache uses any."""
        batch = PagedBatch(self.runner, page)
        memory_per_row = self.scheduler.padded_share
        if memory_per_row is None:  # The batch size is fixed, so memory is not checked.
            return PagingPlan(batch)
        bytes_outside_pages = partial(self.runner.row_bytes, paged=True)
        return PagingPlan(
            batch,
            share_outside_pages=memory_share(bytes_outside_pages),
            share_in_pages=memory_share(self.runner.page_bytes),
        )

    def _should_move_to_pages(self) -> bool:
        """Return whether the batch has too much padding, or a lack of memory limits its size."""
        lengths = [job.cached_length for job in self.scheduler.running]
        width = max(lengths, default=0)
        has_much_padding = sum(lengths) < (1 - MAX_PADDING) * width * len(lengths)
        is_wasteful = width > LONGEST_PADDED and has_much_padding
        return is_wasteful or self.scheduler.is_limited_by_memory()

    def _start_paging(self) -> None:
        """Move to pages, and make the running jobs start again with a prefill.

        The padded cache is dropped and not copied, since two copies may not fit in memory.
        """
        plan = self.paging_plan
        assert plan
        self.paging_plan = None
        self.batch.clear()
        self.batch = plan.batch
        # Tell the scheduler how much memory a row needs from now on. The part outside the pages is
        # still padded to the longest row.
        self.scheduler.padded_share = plan.share_outside_pages
        self.scheduler.paged_share = plan.share_in_pages
        self.scheduler.restart()

    @torch.inference_mode()
    def _turn(self) -> bool:
        """Start jobs, run some steps, and remove finished jobs. Return False if memory ran out.

        A job is updated only after the model has run, so it can still resume if memory runs out.
        """
        scheduler = self.scheduler
        try:
            for group, capacity in scheduler.admit():
                self._prefill(group, capacity)
            # A job can be done right after its prefill, if its signals are not finite.
            unfinished_rows = scheduler.remove_decoded()
            self.batch.keep(unfinished_rows)
            if scheduler.running:
                self._advance(scheduler.running)
                unfinished_rows = scheduler.remove_decoded()
                self.batch.keep(unfinished_rows)
                # The rows have grown. If they no longer fit in memory, some jobs go back to wait.
                rows_that_fit = scheduler.evict_until_fit()
                self.batch.keep(rows_that_fit)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _prefill(self, jobs: list[Job], capacity: int) -> None:
        """Add rows for the jobs to the batch, and give each new job its first token.

        `capacity` is the total number of rows that the cache should reserve space for.
        """
        # The scheduler groups only jobs of one task, so the first job's task is that of all.
        logits = self.batch.add(jobs, self.prefix_of_task(jobs[0].task), capacity)
        tokens, signals = self._choose_tokens(jobs, logits, ahead=0)
        for job, token, row_signals in zip(jobs, tokens.tolist(), signals.tolist(), strict=True):
            # A job that is resuming needs no token. Its latest token was left out of the prefill,
            # and the next step feeds it.
            if not job.tokens:
                _append_token(job, token, row_signals)
                self.on_tokens(1)

    def _advance(self, jobs: list[Job]) -> None:
        """Run some steps for the running jobs, and record the results in the jobs."""
        # Run fewer steps if a job would otherwise generate past its budget or its `think_budget`.
        step_count = min(self.steps_at_once, min(job.max_steps_ahead for job in jobs))
        steps = self.run_ahead(jobs, step_count)
        # Copy the results of all steps to the CPU together. Each list is indexed by step, then row.
        tokens = torch.stack([step.tokens for step in steps]).tolist()
        signals = torch.stack([step.signals for step in steps]).tolist()
        coordinates = torch.stack([step.coordinates for step in steps]).tolist()
        readout_states: dict[Job, Tensor] = {}
        for index, step in enumerate(steps):
            still_generating = sum(job.finish is None for job in jobs)
            self.on_tokens(still_generating)
            for row, job in enumerate(jobs):
                if job.is_decoded:  # Its last token was fed in an earlier step.
                    continue
                fed_position = len(job.tokens) - 1
                _record_step(job, tokens[index][row], signals[index][row], coordinates[index][row])
                # This check must follow `_record_step`. Without a marker, the read-out is the token
                # before the stop token, so it is known only once the stop token has been recorded.
                if job.readout == fed_position:
                    readout_states[job] = step.states[row]
        if readout_states:
            on_host = torch.stack(list(readout_states.values())).cpu().numpy()
            for job, state in zip(readout_states, on_host, strict=True):
                job.state = state.copy()  # A view would keep the whole of `on_host` in memory.

    def run_ahead(self, jobs: list[Job], step_count: int) -> list[Step]:
        """Run several steps without waiting for the device. Return the results of each."""
        tokens = torch.tensor([job.tokens[-1] for job in jobs])
        steps = []
        for ahead in range(step_count):
            logits, states = self.batch.step(tokens)
            tokens, signals = self._choose_tokens(jobs, logits, ahead)
            steps.append(Step(tokens, signals, self.runner.coordinates(states), states))
        return steps

    def _choose_tokens(self, jobs: list[Job], logits: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        """Draw a token for each job, or take its forced one. Return the tokens and their signals.

        Args:
            ahead: How many steps `run_ahead` has already run. Their tokens are still on the device,
                and so are not yet in `job.tokens`.
        """
        uniforms = []
        forced_tokens = []  # One for each job. It is `NOT_FORCED` where the model may choose.
        for job in jobs:
            if job not in self.uniform_streams:
                self.uniform_streams[job] = UniformStream(job.sampling_seed)
            uniforms.append(self.uniform_streams[job].at(len(job.tokens) + ahead))
            # `job.tokens_to_force` lists the forced tokens that are still to come, and is usually
            # empty.
            forced_tokens.append(
                job.tokens_to_force[ahead] if ahead < len(job.tokens_to_force) else NOT_FORCED
            )
        forced_on_device = None
        if any(token != NOT_FORCED for token in forced_tokens):
            forced_on_device = send_to_device(torch.tensor(forced_tokens), logits.device)
        uniforms_on_device = send_to_device(torch.tensor(uniforms), logits.device)
        return choose_tokens(logits, uniforms_on_device, self.sampling, forced_on_device)


def _record_step(job: Job, token: int, signals: list[float], coordinates: list[float]) -> None:
    """Record the coordinates of the token that was fed, and the next token unless the job ended."""
    job.coordinates.extend(coordinates)
    if not math.isfinite(sum(coordinates)):  # A sum is finite only if all its terms are.
        job.finish = "non_finite"
    # `finish` says why the answer ended. If it is set, the token just fed was the last.
    if job.finish:
        job.is_decoded = True
    else:
        _append_token(job, token, signals)


def _append_token(job: Job, token: int, signals: list[float]) -> None:
    """Give a job its next token, or end it if the token's signals are not finite."""
    if math.isfinite(sum(signals)):
        job.push(token)
        job.signals.extend(signals)
    else:
        job.finish = "non_finite"
        job.is_decoded = True


def max_batch_rows(runner: ModelRunner) -> int:
    """Return the most rows that a batch may have: the user's limit, or else the device's."""
    default = MAX_ROWS_CPU if runner.device.type == "cpu" else MAX_ROWS_ACCELERATOR
    users_limit = runner.rows.max_rows
    return users_limit or default


def _make_scheduler(runner: ModelRunner, jobs: Sequence[Job]) -> Scheduler:
    """Build the scheduler. It watches the free memory, unless the user has fixed the batch size."""
    max_rows = max_batch_rows(runner)
    row_share = None if runner.rows.is_fixed else memory_share(runner.row_bytes)
    # To prefill rows of different lengths together, the shorter rows get filler tokens. These
    # cannot be removed afterwards from a layer that has a sliding window or a recurrent state.
    may_prefill_unequal_rows = has_only_full_layers(runner.new_cache())
    return Scheduler(
        jobs, max_rows=max_rows, padded_share=row_share, may_pad=may_prefill_unequal_rows
    )


def _prefix_lookup(runner: ModelRunner, jobs: Sequence[Job]) -> Callable[[str], SharedPrefix]:
    """Return a function from a task's name to the prefix that its jobs' prompts share."""
    prompts_by_task = defaultdict(list)
    for job in jobs:
        prompts_by_task[job.task].append(job.prompt_ids)

    # Tasks start one after the other, so only the latest one's prefix is kept in memory.
    @lru_cache(maxsize=1)
    def prefix_of_task(task: str) -> SharedPrefix:
        return SharedPrefix(runner, prompts_by_task[task])

    return prefix_of_task
