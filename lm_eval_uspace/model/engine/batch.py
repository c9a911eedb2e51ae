"""The rows that are being decoded, and their cache."""

import copy
from collections.abc import Sequence
from functools import partial
from os.path import commonprefix

import torch
from torch import Tensor
from transformers import Cache

from lm_eval_uspace.model.engine import cache as caches
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PagedLayer, Pages
from lm_eval_uspace.model.engine.runner import CHUNK_TOKENS, ModelRunner, past_prompts
from lm_eval_uspace.model.memory import send_to_device

# A shorter prefix saves less than its own forward pass costs.
SHORTEST_PREFIX = 8


class SharedPrefix:
    """The tokens that all prompts begin with, such as a system prompt, computed once."""

    def __init__(self, runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> None:
        self.runner = runner
        shared = commonprefix([list(prompt[:-1]) for prompt in prompts])
        self.ids = list(shared) if len(prompts) > 1 and len(shared) >= SHORTEST_PREFIX else []
        self._cache: Cache = None

    def prefill(
        self, rows: Sequence[Sequence[int]], prompts: Sequence[int], chunk: int
    ) -> tuple[Cache, Tensor]:
        """A cache of rows of equal length, and their next-token logits.

        `prompts` are the lengths of their prompts. Rows are never padded here, so sliding windows
        and recurrent layers see just what they would see alone.
        """
        every = list(zip(map(tuple, rows), prompts, strict=True))
        distinct = list(dict.fromkeys(every))
        cache, (ids, lengths) = self.copies(len(distinct), chunk), zip(*distinct, strict=True)
        logits = self._feed(cache, torch.tensor(ids), len(self.ids), chunk, lengths)
        if len(distinct) < len(every):
            index = torch.tensor([distinct.index(one) for one in every])
            cache.reorder_cache(index)
            logits = logits[index.to(logits.device)]
        return cache, logits

    def copies(self, rows: int, chunk: int) -> Cache:
        """A cache in which each row holds the prefix."""
        if not self.ids:
            return self.runner.new_cache()
        if self._cache is None:
            cache = self.runner.new_cache()
            self._feed(cache, torch.tensor([self.ids]), 0, chunk)
            self._cache = cache
        cache = copy.deepcopy(self._cache)
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))
        return cache

    def _feed(
        self, cache: Cache, ids: Tensor, start: int, chunk: int, prompts: Sequence[int] = ()
    ) -> Tensor:
        for position in range(start, ids.shape[1], chunk):
            logits, _ = self.runner.extend(
                cache, ids[:, position : position + chunk], position, keep=1, prompts=prompts
            )
        return logits[:, 0]


class PaddedBatch:
    """Rows of any lengths, padded on the left. They join and leave between steps."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.clear()

    def clear(self) -> None:
        self.cache: Cache = None
        self.lengths: list[int] = []

    def add(self, jobs: Sequence[Job], prefix: SharedPrefix, room: int) -> Tensor:
        """Append rows, and return their next-token logits, which need rows of equal length."""
        rows, lengths = [job.context for job in jobs], [job.cached for job in jobs]
        padded = [[*row, *row[-1:] * (max(lengths) - len(row))] for row in rows]
        cache, logits = prefix.prefill(padded, [len(job.prompt_ids) for job in jobs], CHUNK_TOKENS)
        self._join(cache, lengths, room)
        self.lengths += lengths
        return logits

    def _join(self, cache: Cache, lengths: list[int], room: int) -> None:
        if len(set(lengths)) > 1:
            caches.pad_on_the_left(cache, lengths)
        if self.cache is None:
            self.cache = cache
            caches.adopt(cache, partial(caches.GrowingLayer, room=room))
        else:
            caches.join(self.cache, cache, width=max(self.lengths + lengths), room=room)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        runner, width = self.runner, max(self.lengths)
        lengths = send_to_device(torch.tensor(self.lengths), runner.device)[:, None]
        mask = torch.arange(width + 1, device=runner.device) >= width - lengths
        logits, states, _ = runner.forward(
            tokens[:, None],
            keep=1,
            cache=self.cache,
            generated=True,
            position_ids=lengths,
            attention_mask=mask.long(),
        )
        self.lengths = [length + 1 for length in self.lengths]
        return logits[:, 0], states[:, 0]

    def keep(self, order: list[int]) -> None:
        if not order:
            self.clear()
            return
        if len(order) == len(self.lengths):
            return
        before = max(self.lengths)
        self.lengths = [self.lengths[row] for row in order]
        width = max(self.lengths)
        caches.keep(self.cache, order, trim=before - width, width=width)


class PagedBatch(PaddedBatch):
    """Layers that keep every token keep them in pages. Sliding windows stay padded."""

    def __init__(self, runner: ModelRunner, page: int) -> None:
        self.page = page
        super().__init__(runner)

    def clear(self) -> None:
        super().clear()
        if hasattr(self, "pages"):
            self.pages.layers = []  # They point to each other, so their memory would linger.
        self.pages: Pages = Pages(self.page)

    def _join(self, cache: Cache, lengths: list[int], room: int) -> None:
        sources = caches.full_layers(cache)
        if self.cache is None:
            self.cache = cache
            self.pages.layers = caches.adopt(cache, partial(PagedLayer, pages=self.pages))
        else:
            caches.join(self.cache, cache, width=max(self.lengths + lengths), room=room)
        self.pages.add(sources, lengths, first_row=len(self.lengths))

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        self.pages.begin_step(self.lengths)
        return super().step(tokens)

    def keep(self, order: list[int]) -> None:
        if 0 < len(order) < len(self.lengths):
            self.pages.keep(order, len(self.lengths))
        super().keep(order)


class SingleRowBatch:
    """One row, on the model's own cache or on none: slow, but any causal model can do it."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.use_cache = runner.mode == "alone"
        self.clear()

    def clear(self) -> None:
        self.cache: Cache = None
        self.ids: list[int] = []
        self.prompt = 0

    def add(self, jobs: Sequence[Job], prefix: SharedPrefix, room: int) -> Tensor:
        (job,) = jobs
        self.prompt = len(job.prompt_ids)
        return self._feed(job.context)[0]

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self._feed(tokens.tolist())

    def keep(self, order: list[int]) -> None:
        if not order:
            self.clear()

    def _feed(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        self.ids += tokens
        ids = torch.tensor([self.ids if self.cache is None else tokens])
        generated = past_prompts([self.prompt], len(self.ids) - ids.shape[1], ids.shape[1])
        logits, states, cache = self.runner.forward(
            ids, keep=1, cache=self.cache, use_cache=self.use_cache, generated=generated
        )
        self.cache = cache if self.use_cache else None
        return logits[:, 0], states[:, 0]
