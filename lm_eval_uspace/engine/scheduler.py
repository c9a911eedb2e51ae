"""Which jobs are in the batch, and which wait. It touches no tensor."""

import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.errors import UspaceError

logger = logging.getLogger(__name__)

# A prefill's activations must stay small beside the cache. Long prompts are fed in chunks, so
# a few rows always fit.
PREFILL_TOKENS = 2048
LEAST_PREFILL_ROWS = 8
# Rows that are padded to be prefilled together reach at least this share of the longest.
SHORTEST_SHARE = 0.75
# Prompts of equal length are prefilled together. Sorting only this many batches at a time keeps
# an unfinished run close to the order that was asked for.
SORTED_BATCHES = 8


class Scheduler:
    """`running` is in the order of the batch's rows.

    `most` caps the rows, and `fitting` says how many rows of a given length the memory holds.
    With `may_pad`, jobs that have tokens already start together even if their lengths differ.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        most: int,
        fitting: Callable[[int], int] | None = None,
        may_pad: bool = False,
    ) -> None:
        self.may_pad = may_pad
        self.most = self.allowed = most
        self.attempted = 0
        """The rows that memory was last asked for, of which a prefill has started only some."""
        self.patience = self.to_finish = 0
        """How many jobs must finish before a shrunken batch grows, and how many still must."""
        self.fitting = fitting
        self.running: list[Job] = []
        self.waiting: deque[Job] = deque()
        self.finished: deque[Job] = deque()
        window = SORTED_BATCHES * most
        for start in range(0, len(jobs), window):
            for _, same_task in groupby(jobs[start : start + window], lambda job: job.task):
                self.waiting += sorted(same_task, key=lambda job: -job.cached)

    def admit(self) -> Iterator[tuple[list[Job], int]]:
        """Start groups to prefill together. With each comes how many rows to keep space for."""
        if not self.waiting:
            return
        room = self._room(max(_horizon(job) for job in (*self.running, self.waiting[0])))
        # A few rows at a time, since a prefill costs about as much as a step.
        if self.running and room - len(self.running) < max(1, room // 8):
            return
        while self.waiting:
            room = min(room, self._room(_horizon(self.waiting[0])))
            if len(self.running) >= room:
                break
            group = self._next_group(room - len(self.running))
            self.running += group
            self.attempted = min(room, len(self.running) + len(self.waiting))
            yield group, self.attempted
        self.attempted = 0

    def release(self) -> list[int]:
        """Take out the jobs that are done. Returns the rows that stay, in their new order."""
        done = [job for job in self.running if job.done]
        self.finished += done
        self.to_finish -= len(done)
        if self.most < self.allowed and self.to_finish <= 0:
            self.most = min(self.allowed, self.most + max(1, self.most // 8))
            self.to_finish = self.patience
        return self._remove(done)

    def make_room(self) -> list[int]:
        """Jobs that have outgrown the memory wait, youngest first. Returns as `release` does."""
        by_age = sorted(self.running, key=lambda job: job.cached)
        excess = max(0, len(by_age) - self._room(by_age[-1].cached)) if by_age else 0
        self.waiting.extendleft(by_age[:excess])
        return self._remove(by_age[:excess])

    def out_of_memory(self) -> None:
        """Every job waits again, with the tokens that it has, for a smaller batch."""
        if self.most == 1:
            raise UspaceError(
                "Out of memory with a single row. Finished traces are saved. Free memory, spread "
                "the model with parallelize=True, or lower the budget with --gen_kwargs "
                "max_gen_toks=N, which keeps the tokens that are saved."
            )
        rows = min(self.most, max(self.attempted, len(self.running)))
        self.release()
        self.most = max(1, rows * 2 // 3)
        # Each failure costs every row's cache, so the next try comes later.
        self.patience = self.to_finish = min(max(self.most, 2 * self.patience), 4 * self.allowed)
        logger.warning("Out of memory. Going on with at most %d rows; no token is lost.", self.most)
        self.waiting.extendleft(sorted(self.running, key=lambda job: job.cached))
        self.running = []

    def _next_group(self, free: int) -> list[Job]:
        group = [self.waiting.popleft()]
        size = min(free, max(LEAST_PREFILL_ROWS, PREFILL_TOKENS // group[0].cached))
        while self.waiting and len(group) < size and self._may_join(group, self.waiting[0]):
            group.append(self.waiting.popleft())
        return group

    def _may_join(self, group: list[Job], job: Job) -> bool:
        """A new job takes its first token from the prefill, which padding would spoil."""
        if job.task != group[0].task:
            return False
        if self.may_pad and all(one.tokens for one in (*group, job)):
            return SHORTEST_SHARE * group[0].cached <= job.cached <= group[0].cached
        return all(one.cached == job.cached for one in group)

    def _remove(self, leaving: list[Job]) -> list[int]:
        """The last rows fill the gaps, so that few rows of the cache move."""
        staying = [row for row, job in enumerate(self.running) if job not in leaving]
        first = self.running[: len(staying)]
        order = [staying.pop() if job in leaving else row for row, job in enumerate(first)]
        self.running = [self.running[row] for row in order]
        return order

    def _room(self, length: int) -> int:
        return min(self.most, self.fitting(length)) if self.fitting else self.most


def _horizon(job: Job) -> int:
    """The length to plan for. Few traces use a large budget, so it is not the worst case."""
    return min(len(job.prompt_ids) + job.budget, 2 * job.cached + 1024)
