"""Which jobs are in the batch, and which wait. It touches no tensor."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

# A prefill's activations must stay small beside the cache. Long prompts are fed in chunks, so
# a few rows always fit.
PREFILL_TOKENS = 2048
LEAST_PREFILL_ROWS = 8
# Rows that are padded to be prefilled together reach at least this share of the longest.
SHORTEST_SHARE = 0.75
# Jobs start in the order that was asked for, since an unfinished run counts only a beginning of
# it. But one takes along later prompts of its own length, as those are prefilled together. They
# come from one batch ahead at first, and later from half as far as the run has come, up to this.
MOST_BATCHES_AHEAD = 8
Share = Callable[[int], float]


class Scheduler:
    """`running` is in the order of the batch's rows.

    `most` caps the rows. From a length, `padded_share` gives the share of the memory that each row
    takes if the longest is that long, and `own_share` what a row of that length takes in pages.
    With `may_pad`, jobs that have tokens already start together even if their lengths differ.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        most: int,
        padded_share: Share | None = None,
        own_share: Share | None = None,
        may_pad: bool = False,
    ) -> None:
        self.may_pad = may_pad
        self.most = self.allowed = most
        self.attempted = 0
        """The rows that memory was last asked for, of which a prefill has started only some."""
        self.patience = self.to_finish = 0
        """How many jobs must finish before a shrunken batch grows, and how many still must."""
        self.padded_share, self.own_share = padded_share, own_share
        self.running: list[Job] = []
        self.waiting = deque(jobs)
        self.finished: deque[Job] = deque()
        self.total = len(jobs)

    def admit(self) -> Iterator[tuple[list[Job], int]]:
        """Start groups to prefill together. With each comes how many rows to keep space for."""
        if not self.waiting:
            return
        room = self._planned_room()
        # A few rows at a time, since a prefill costs about as much as a step.
        if self.running and room - len(self.running) < max(1, room // 8):
            return
        while self.waiting and len(self.running) < room:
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
        excess = max(0, len(by_age) - self._room(job.cached for job in reversed(by_age)))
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
        self.restart()

    def restart(self) -> None:
        """Every running job waits again, the longest first."""
        self.waiting.extendleft(sorted(self.running, key=lambda job: job.cached))
        self.running = []

    def lacks_memory(self) -> bool:
        """Whether more jobs would run if there were more."""
        return self._planned_room() < self.most

    def _planned_room(self) -> int:
        return self._room(map(self._horizon, chain(self.running, self.waiting)))

    def _next_group(self, free: int) -> list[Job]:
        group = [self.waiting.popleft()]
        size = min(free, max(LEAST_PREFILL_ROWS, PREFILL_TOKENS // group[0].cached))
        ahead = min((self.total - len(self.waiting)) // 2, MOST_BATCHES_AHEAD * self.allowed)
        for job in list(islice(self.waiting, max(self.allowed, ahead))):
            if len(group) < size and self._may_join(group, job):
                self.waiting.remove(job)
                group.append(job)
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

    def _room(self, lengths: Iterable[int]) -> int:
        """How many of these rows fit, taken in their order. `most` if they all do."""
        if self.padded_share is None:
            return self.most
        longest, in_pages = 0, 0.0
        for before, length in enumerate(islice(lengths, self.most)):
            longest = max(longest, length)
            in_pages += self.own_share(length) if self.own_share else 0
            if before and in_pages + (before + 1) * self.padded_share(longest) > 1:
                return before
        return self.most

    def _horizon(self, job: Job) -> int:
        """The length to plan for. Few traces use a large budget, so it is not the worst case.

        A row that has to wait gives its pages back at once, so with pages a small margin will do.
        """
        planned = job.cached * 5 // 4 + 32 if self.own_share else 2 * job.cached + 1024
        return min(len(job.prompt_ids) + job.budget, planned)
