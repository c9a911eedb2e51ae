"""The decode loop: finished rows leave, waiting ones take their places, logits are never kept."""

import gc
import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from lm_eval_uspace.engine.batch import LoneBatch, PaddedBatch
from lm_eval_uspace.engine.job import Job
from lm_eval_uspace.engine.memory import is_out_of_memory
from lm_eval_uspace.engine.network import CHUNK_TOKENS, Network
from lm_eval_uspace.engine.signals import Sampling, choose, token_signals
from lm_eval_uspace.errors import UspaceError

logger = logging.getLogger(__name__)

PREFILL_TOKENS = 2048
SORTED_BATCHES = 8


@dataclass(frozen=True)
class RowLimit:
    most: int
    fitting: Callable[[int], int] | None = None
    """How many rows of a given length fit in memory. None where the user chose the number."""


class Row:
    """A job in progress. It can lose its cache at any time and go on from its tokens."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.transcript = job.transcript
        self.random: np.random.Generator | None = None
        self.uniform = 0.0
        self.done = False

    def start(self) -> None:
        if self.random is None:
            self.random = np.random.Generator(np.random.PCG64(self.job.stream))
            self.uniform = self.random.random(dtype=np.float32)

    @property
    def context(self) -> list[int]:
        """What its cache holds between steps: all but the latest token."""
        return self.job.prompt_ids + self.transcript.tokens[:-1]

    @property
    def length(self) -> int:
        return len(self.job.prompt_ids) + max(0, len(self.transcript.tokens) - 1)

    @property
    def horizon(self) -> int:
        """The length to plan for. Few traces use a large budget, so it is not the worst case."""
        return min(len(self.job.prompt_ids) + self.transcript.budget, 2 * self.length + 1024)

    def take(self, token: int, signals: list[float]) -> None:
        assert self.random is not None
        if not math.isfinite(sum(signals)):
            self.transcript.finish, self.done = "non_finite", True
            return
        self.transcript.push(token)
        self.job.signals.extend(signals)
        self.uniform = self.random.random(dtype=np.float32)

    def advance(self, token: int, signals: list[float], coordinates: list[float]) -> bool:
        """The latest token was the input of a step. Returns whether it is the read-out."""
        fed = len(self.transcript.tokens) - 1
        self.job.coordinates.extend(coordinates)
        if not math.isfinite(sum(coordinates)):
            self.transcript.finish = "non_finite"
        if self.transcript.finish:
            self.done = True
        else:
            self.take(token, signals)
        return self.transcript.readout == fed


class Decoder:
    def __init__(
        self,
        network: Network,
        batch: PaddedBatch | LoneBatch,
        sampling: Sampling,
        limit: RowLimit,
        on_tokens: Callable[[int], None],
    ) -> None:
        self.network = network
        self.batch = batch
        self.sampling = sampling
        self.most, self.fitting = limit.most, limit.fitting
        self.on_tokens = on_tokens
        self.rows: list[Row] = []
        self.waiting: deque[Row] = deque()

    def run(self, jobs: Sequence[Job]) -> Iterator[Job]:
        """Yield each job as it finishes."""
        rows, window = [Row(job) for job in jobs], SORTED_BATCHES * self.most
        # Prompts of equal length are prefilled together. Sorting only within a window keeps an
        # unfinished run close to the order that was asked for.
        for start in range(0, len(rows), window):
            self.waiting += sorted(rows[start : start + window], key=lambda row: -row.length)
        while self.rows or self.waiting:
            finished: list[Row] = []
            if not self._turn(finished):
                self._shrink()
            yield from (row.job for row in finished)

    @torch.inference_mode()
    def _turn(self, finished: list[Row]) -> bool:
        """Returns False if memory ran out. Rows change only after the tensors are computed."""
        try:
            self._admit()
            self._release(finished)
            if self.rows:
                self._step()
                self._release(finished)
                self._make_room()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            finished += [row for row in self.rows if row.done]
            self.rows = [row for row in self.rows if not row.done]
            return False
        return True

    def _admit(self) -> None:
        if not self.waiting:
            return
        room = self._room(max(row.horizon for row in (*self.rows, self.waiting[0])))
        # A few rows at a time, since a prefill costs about as much as a step.
        if self.rows and room - len(self.rows) < max(1, room // 8):
            return
        while self.waiting:
            room = min(room, self._room(self.waiting[0].horizon))
            if len(self.rows) >= room:
                break
            group = self._next_group(room - len(self.rows))
            self.rows += group
            space = min(room, len(self.rows) + len(self.waiting))
            logits = self.batch.add([row.context for row in group], space)
            for row, token, signals in zip(group, *self._choose(group, logits), strict=True):
                if not row.transcript.tokens:
                    row.take(token, signals)
                    self.on_tokens(1)

    def _next_group(self, free: int) -> list[Row]:
        length = self.waiting[0].length
        free = min(free, PREFILL_TOKENS // min(length, CHUNK_TOKENS))
        group: list[Row] = []
        while self.waiting and len(group) < free and self.waiting[0].length == length:
            group.append(self.waiting.popleft())
            group[-1].start()
        return group

    def _step(self) -> None:
        logits, states = self.batch.step([row.transcript.tokens[-1] for row in self.rows])
        tokens, signals = self._choose(self.rows, logits)
        coordinates = self.network.coordinates(states).tolist()
        self.on_tokens(sum(row.transcript.finish is None for row in self.rows))
        for index, row in enumerate(self.rows):
            if row.advance(tokens[index], signals[index], coordinates[index]):
                row.job.state = states[index].cpu().numpy().copy()

    def _choose(self, rows: list[Row], logits: Tensor) -> tuple[list[int], list[list[float]]]:
        if rows[0].job.forced is None:
            uniforms = torch.tensor([row.uniform for row in rows], device=logits.device)
            tokens, signals = choose(logits, uniforms, self.sampling)
        else:
            tokens = torch.tensor(list(map(_forced_token, rows)), device=logits.device)
            signals = token_signals(logits, tokens)
        return tokens.tolist(), signals.tolist()

    def _release(self, finished: list[Row]) -> None:
        leaving = [row for row in self.rows if row.done]
        finished += leaving
        self._remove(leaving)

    def _make_room(self) -> None:
        """Rows that have outgrown the memory wait, youngest first, and keep their tokens."""
        if not self.rows:
            return
        excess = len(self.rows) - self._room(max(row.length for row in self.rows))
        if excess > 0:
            youngest = sorted(self.rows, key=lambda row: row.length)[:excess]
            self.waiting.extendleft(youngest)
            self._remove(youngest)

    def _remove(self, leaving: list[Row]) -> None:
        """Fill the gaps with the last rows, so that few rows of the cache move."""
        if not leaving:
            return
        staying = [index for index, row in enumerate(self.rows) if row not in leaving]
        count = len(staying)
        order = [staying.pop() if row in leaving else i for i, row in enumerate(self.rows[:count])]
        self.rows = [self.rows[index] for index in order]
        self.batch.keep(order)

    def _room(self, length: int) -> int:
        return min(self.most, self.fitting(length)) if self.fitting else self.most

    def _shrink(self) -> None:
        if self.most == 1:
            raise UspaceError(
                "Out of memory with a single row. Finished traces are saved. Free memory, spread "
                "the model with parallelize=True, or lower the budget with --gen_kwargs "
                "max_gen_toks=N (which starts a new run)."
            )
        self.most = max(1, min(self.most, len(self.rows)) * 2 // 3)
        logger.warning("Out of memory. Going on with at most %d rows; no token is lost.", self.most)
        self.waiting.extendleft(sorted(self.rows, key=lambda row: row.length))
        self.rows = []
        self.batch.clear()
        gc.collect()
        torch.cuda.empty_cache()


def _forced_token(row: Row) -> int:
    """Past the end any token will do: that step is only for the last token's state."""
    forced, index = row.job.forced or (), len(row.transcript.tokens)
    return forced[index] if index < len(forced) else 0
