"""The scheduler, which decides which jobs are in the decoder's batch and which wait.

This is continuous batching: when a job finishes, a waiting one takes its row. In each turn the
`Decoder` calls `admit` to start jobs, runs the model, and calls `remove_decoded` and
`evict_until_fit` to take jobs out. The scheduler touches no tensor. It tells the decoder which rows
of the cache to keep.

A job starts with a *prefill*: a forward pass that fills the job's row of the key-value cache. The
row holds the prompt and all generated tokens except the latest, which is the input of the next
decoding step. `Job.cached_length` is the length of the row. A job that is sent back to wait loses
its row but keeps its tokens, and is prefilled again.

The cache either pads all rows to the longest, or keeps them in *pages* of a few tokens each. Some
layers, such as sliding-window layers, are always padded, so a row can need both padding and pages.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice

from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.utils.errors import UspaceError

logger = logging.getLogger(__name__)

# The limit on a prefill's tokens over all its rows. It keeps the activations small compared with
# the cache.
PREFILL_TOKENS = 2048
# A prefill with at most this many rows is exempt from that limit. The model reads long rows a chunk
# at a time, so the activations of a few rows stay small however long the rows are.
PREFILL_ROWS_ALWAYS_ALLOWED = 8
# In a padded prefill, every row must have at least this fraction of the longest row's length.
MIN_LENGTH_RATIO = 0.75
# Jobs should start in the order given, because an interrupted run is analysed only up to its first
# missing answer. But it is faster to prefill a job together with later jobs of the same length. As
# a compromise, `_take_group` looks for such jobs at most this many batches ahead in the queue.
MAX_BATCHES_AHEAD = 8

MemoryShare = Callable[[int], float]
"""A function from a row's length in tokens to the fraction of the usable memory that it needs."""


class Scheduler:
    """Moves jobs from `waiting` to `running` to `finished`, within limits on rows and memory.

    Args:
        jobs: The jobs, in the order in which they should start.
        max_rows: The most jobs that may run at once.
        padded_share: The fraction of the memory that each row needs outside of pages, as a function
            of the longest row's length. If None, memory is not considered until it runs out.
        paged_share: The fraction of the memory that a row's pages need, as a function of that row's
            length. None if the cache has no pages.
        may_pad: Whether the model allows a prefill with rows of different lengths. `_may_join` says
            which jobs can be padded.

    Attributes:
        running: The jobs in the batch, in the order of its rows.
        row_limit: The most rows for now. It drops below `max_rows` when memory runs out, and then
            grows back as jobs finish.
    """

    def __init__(
        self,
        jobs: Sequence[Job],
        max_rows: int,
        padded_share: MemoryShare | None = None,
        paged_share: MemoryShare | None = None,
        may_pad: bool = False,
    ) -> None:
        self.max_rows = max_rows
        self.padded_share = padded_share
        self.paged_share = paged_share
        self.may_pad = may_pad
        self.job_count = len(jobs)
        self.waiting = deque(jobs)
        self.running: list[Job] = []
        self.finished: deque[Job] = deque()
        self.row_limit = max_rows
        self.reserved_rows = 0
        """During `admit`, the number of rows that the cache keeps space for. 0 at other times.

        It is stored so that `shrink_after_out_of_memory` knows the size of a failed prefill.
        """
        self.growth_interval = 0
        """How many jobs must finish each time before a lowered `row_limit` grows."""
        self.finishes_until_growth = 0
        """How many more jobs must finish before `row_limit` next grows."""

    def admit(self) -> Iterator[tuple[list[Job], int]]:
        """Start waiting jobs while there is room.

        Yields:
            A group of jobs to prefill together, which have just been appended to `running`, and the
            number of rows that the cache should keep space for.
        """
        if not self.waiting:
            return
        capacity = self._planned_capacity()
        # A prefill costs about as much as a decoding step of the whole batch. To need fewer
        # prefills, we wait until an eighth of the rows are free.
        if self.running and capacity - len(self.running) < _eighth(capacity):
            return
        while self.waiting and len(self.running) < capacity:
            group = self._take_group(free_rows=capacity - len(self.running))
            self.running += group
            self.reserved_rows = min(capacity, len(self.running) + len(self.waiting))
            yield group, self.reserved_rows
        self.reserved_rows = 0

    def remove_decoded(self) -> list[int]:
        """Move jobs that are done to `finished`, and let a lowered `row_limit` grow if it is due.

        Returns:
            The rows that stay, in their new order.
        """
        decoded = [job for job in self.running if job.is_decoded]
        self.finished += decoded
        self.finishes_until_growth -= len(decoded)
        if self.row_limit < self.max_rows and self.finishes_until_growth <= 0:
            self.row_limit = min(self.max_rows, self.row_limit + _eighth(self.row_limit))
            self.finishes_until_growth = self.growth_interval
        return self._remove(decoded)

    def evict_until_fit(self) -> list[int]:
        """Send the shortest jobs back to wait if the batch has outgrown the memory.

        The shortest jobs are the cheapest to prefill again.

        Returns:
            The rows that stay, in their new order.
        """
        shortest_first = sorted(self.running, key=lambda job: job.cached_length)
        longest_first = reversed(shortest_first)
        max_staying = self._rows_that_fit(job.cached_length for job in longest_first)
        n_leaving = max(0, len(self.running) - max_staying)
        leaving = shortest_first[:n_leaving]
        self.waiting.extendleft(leaving)
        return self._remove(leaving)

    def shrink_after_out_of_memory(self) -> None:
        """Set `row_limit` to two thirds of the batch that ran out of memory, and requeue its jobs.

        Raises:
            UspaceError: If the limit was one row already.
        """
        if self.row_limit == 1:
            raise UspaceError(
                "Out of memory with a single row. Finished traces are saved. Free memory, spread "
                "the model with parallelize=True, or lower the budget with --gen_kwargs "
                "max_gen_toks=N, which keeps the tokens that are saved."
            )
        # The batch size that failed. During a prefill, it includes rows reserved for waiting jobs.
        failed_rows = min(self.row_limit, max(self.reserved_rows, len(self.running)))
        # Jobs that are done must not be sent back to wait.
        self.remove_decoded()
        self.row_limit = max(1, failed_rows * 2 // 3)
        # A failure is costly, since every row's cache must be computed again. So each failure
        # doubles the number of jobs that must finish before the limit grows. That number is at
        # least one batch at the new limit, and at most four full batches.
        doubled_interval = max(self.row_limit, 2 * self.growth_interval)
        self.growth_interval = min(doubled_interval, 4 * self.max_rows)
        self.finishes_until_growth = self.growth_interval
        message = "Out of memory. Going on with at most %d rows; no token is lost."
        logger.warning(message, self.row_limit)
        self.restart()

    def restart(self) -> None:
        """Send all running jobs to the front of the queue, longest first.

        This order lets them share prefills, because no job joins the prefill of a shorter one.
        """
        # `extendleft` reverses the order.
        self.waiting.extendleft(sorted(self.running, key=lambda job: job.cached_length))
        self.running = []

    def is_limited_by_memory(self) -> bool:
        """Return whether the memory estimate allows fewer rows than `row_limit` does."""
        return self._planned_capacity() < self.row_limit

    def _planned_capacity(self) -> int:
        """Return how many jobs would fit in memory if each grew to its planned length."""
        jobs = chain(self.running, self.waiting)
        return self._rows_that_fit(self._planned_length(job) for job in jobs)

    def _planned_length(self, job: Job) -> int:
        """Return the length to keep memory for: the job's present length and a margin for growth.

        We do not plan for the whole budget, since few answers use all of it. With pages a small
        margin is enough, because evicting a row frees its pages at once. Without pages, every row
        grows with the longest one, so the margin is larger.
        """
        # The exact sizes of both margins are arbitrary.
        if self.paged_share:
            with_margin = job.cached_length + job.cached_length // 4 + 32
        else:
            with_margin = 2 * job.cached_length + 1024
        longest_possible = len(job.prompt_ids) + job.budget
        return min(longest_possible, with_margin)

    def _rows_that_fit(self, lengths: Iterable[int]) -> int:
        """Count how many rows of these lengths fit in memory, taken in order.

        The first row always counts as fitting, so that at least one job can run. If all fit, the
        result is `row_limit`, even if there are fewer lengths than that.
        """
        if self.padded_share is None:
            return self.row_limit
        longest = 0
        share_in_pages = 0.0
        for rows, length in enumerate(islice(lengths, self.row_limit), start=1):
            longest = max(longest, length)
            if self.paged_share:
                share_in_pages += self.paged_share(length)
            # A total share above 1 is more than the usable memory.
            if rows > 1 and share_in_pages + rows * self.padded_share(longest) > 1:
                return rows - 1
        return self.row_limit

    def _take_group(self, free_rows: int) -> list[Job]:
        """Take the first job from `waiting`, with later ones that can share its prefill."""
        first = self.waiting.popleft()
        group = [first]
        # `_may_join` accepts no job longer than `first`, so each row has `first`'s length at most.
        rows_within_token_limit = PREFILL_TOKENS // first.cached_length
        max_size = min(free_rows, max(PREFILL_ROWS_ALWAYS_ALLOWED, rows_within_token_limit))
        for job in list(islice(self.waiting, self._look_ahead())):
            if len(group) < max_size and self._may_join(group, job):
                self.waiting.remove(job)
                group.append(job)
        return group

    def _look_ahead(self) -> int:
        """Return how many waiting jobs to search for jobs that can share a prefill.

        The search covers one batch at first, and widens as the run goes on. If a run is interrupted
        early, its few answers are then still near the front of the given order.
        """
        n_started = self.job_count - len(self.waiting)
        fewest, most = self.max_rows, MAX_BATCHES_AHEAD * self.max_rows
        return max(fewest, min(n_started // 2, most))

    def _may_join(self, group: list[Job], job: Job) -> bool:
        """Return whether a job can be prefilled together with a group.

        A prefill returns the logits at each row's last position, which is padding in a shorter row.
        A new job draws its first token from those logits, and so cannot be padded. A job that is
        resuming (`job.tokens` is not empty) ignores the logits, and continues from the latest token
        that it generated. So we allow different lengths only if every job in the group is resuming.
        """
        first = group[0]
        # A task's prompts begin with a common prefix. A prefill reuses that prefix's cache for all
        # its rows, so it cannot mix tasks.
        if job.task != first.task:
            return False
        all_are_resuming = all(member.tokens for member in [*group, job])
        if self.may_pad and all_are_resuming:
            min_length = MIN_LENGTH_RATIO * first.cached_length
            return min_length <= job.cached_length <= first.cached_length
        return all(member.cached_length == job.cached_length for member in group)

    def _remove(self, leaving: list[Job]) -> list[int]:
        """Take jobs out of `running`, and return the old row numbers of those that stay.

        The last rows fill the gaps, so that few rows of the cache move. If row 1 leaves a batch of
        four, the result is [0, 3, 2].
        """
        staying_rows = [row for row, job in enumerate(self.running) if job not in leaving]
        new_size = len(staying_rows)
        order = []
        for row in range(new_size):
            if self.running[row] in leaving:
                order.append(staying_rows.pop())  # The last staying row moves into this gap.
            else:
                order.append(row)
        self.running = [self.running[row] for row in order]
        return order


def _eighth(rows: int) -> int:
    """Return an eighth of a number of rows, but at least one."""
    return max(1, rows // 8)
