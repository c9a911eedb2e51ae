"""The rows that are being decoded together, and their key-value cache.

The `Decoder` holds one batch, with a row for each running job. There are three batch classes, which
have the same four methods:

- `add` computes the cache of new rows from their tokens so far, which is called a prefill.
- `step` feeds one more token to every row.
- `keep` keeps the listed rows, and drops those whose jobs have finished or must wait for memory.
- `clear` drops all rows.

`PaddedBatch` is the usual class. `PagedBatch` saves memory when rows differ much in length.
`SingleRowBatch` is the fallback for a model that fails the engine's test of batched decoding.

A `ModelRunner` makes the forward passes. Its argument `keep=1`, which is unrelated to the method
`keep`, asks for the last position's outputs only. In shapes, V is the size of the vocabulary and d
is the width of the hidden state.
"""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from transformers import Cache

from lm_eval_uspace.model.engine import cache as caches
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.pages import PagedLayer, Pages
from lm_eval_uspace.model.engine.runner import CHUNK_TOKENS, ModelRunner, generated_positions
from lm_eval_uspace.model.memory import send_to_device
from lm_eval_uspace.utils.sequences import common_prefix_length

# A prefix with fewer tokens is not shared, because its extra forward pass costs more than it saves.
SHORTEST_PREFIX = 8


class SharedPrefix:
    """The common beginning of several prompts, such as a system prompt.

    The prefix's cache is computed once, and every prefill starts from a copy of that cache.

    Attributes:
        ids: The shared tokens, or an empty list if there is one prompt or the prefix is too short.
    """

    def __init__(self, runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> None:
        self.runner = runner
        shared = prompts[0] if prompts else []
        for prompt in prompts:
            # A prompt's last token is never shared, since a prefill must feed it to get its logits.
            shared = shared[: common_prefix_length(shared, prompt[:-1])]
        is_worth_sharing = len(prompts) > 1 and len(shared) >= SHORTEST_PREFIX
        self.ids = list(shared) if is_worth_sharing else []
        self._cache: Cache = None  # The first call of `new_cache` computes it.

    def prefill(
        self, rows: Sequence[Sequence[int]], prompt_lengths: Sequence[int], chunk: int
    ) -> tuple[Cache, Tensor]:
        """Compute the cache of some rows, and their next-token logits [rows, V].

        No attention mask is needed, because every row starts in column 0 and any padding comes
        after its real tokens. Identical rows are computed once.

        Args:
            rows: The token ids of each row, including any padding. All rows must be equally long,
                and begin with this prefix.
            prompt_lengths: The length of each row's prompt. Steering changes the hidden state only
                after the prompt.
            chunk: The most tokens of a row to feed at one time.
        """
        # Equal tokens with different prompt lengths are steered differently, so the key has both.
        keys = [(tuple(row), length) for row, length in zip(rows, prompt_lengths, strict=True)]
        distinct = list(dict.fromkeys(keys))
        distinct_rows = [row for row, _length in distinct]
        distinct_lengths = [length for _row, length in distinct]
        cache = self.new_cache(len(distinct), chunk)
        logits = self._feed(
            cache,
            torch.tensor(distinct_rows),
            start=len(self.ids),
            chunk=chunk,
            prompt_lengths=distinct_lengths,
        )
        if len(distinct) < len(keys):
            # Restore the duplicates. `reorder_cache` copies a row whose index is listed twice.
            source_rows = torch.tensor([distinct.index(key) for key in keys])
            cache.reorder_cache(source_rows)
            logits = logits[source_rows.to(logits.device)]
        return cache, logits

    def new_cache(self, rows: int, chunk: int) -> Cache:
        """Return a new cache in which each of `rows` rows holds the prefix."""
        if not self.ids:
            return self.runner.new_cache()
        if self._cache is None:
            cache = self.runner.new_cache()
            self._feed(cache, torch.tensor([self.ids]), start=0, chunk=chunk)
            # Store the cache only once it is complete, since `_feed` may run out of memory.
            self._cache = cache
        cache = copy.deepcopy(self._cache)
        cache.reorder_cache(torch.zeros(rows, dtype=torch.long))  # Every row is a copy of row 0.
        return cache

    def _feed(
        self, cache: Cache, ids: Tensor, start: int, chunk: int, prompt_lengths: Sequence[int] = ()
    ) -> Tensor:
        """Feed the columns of `ids` from `start` on, and return the last one's logits [rows, V].

        Empty `prompt_lengths` mean that all the tokens belong to the prompts, so none is steered.
        """
        for position in range(start, ids.shape[1], chunk):
            chunk_ids = ids[:, position : position + chunk]
            logits, _states = self.runner.extend(
                cache, chunk_ids, position, keep=1, prompt_lengths=prompt_lengths
            )
        return logits[:, 0]  # With `keep=1`, the logits are [rows, 1, V].


class PaddedBatch:
    """A batch whose rows are padded on the left to the longest. Rows join and leave between steps.

    Attributes:
        cache: The cache of all rows, or None while there is no row.
        lengths: How many tokens each row has in the cache, without its padding.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.clear()

    def clear(self) -> None:
        """Drop all rows, and free their cache."""
        self.cache: Cache = None
        self.lengths: list[int] = []

    def add(self, jobs: Sequence[Job], prefix: SharedPrefix, capacity: int) -> Tensor:
        """Prefill a row for each job, append the rows, and return their logits [jobs, V].

        The prefill pads shorter rows on the right, and `_join` then moves the padding to the left.
        The jobs must be of equal length, so that no row is padded, in either of these cases:

        - Any job has yet to sample its first token. It samples that token from the returned logits,
          which for a padded row would be those of a padding token.
        - The model has a sliding-window or recurrent layer, in whose cache padding cannot be moved.

        Args:
            capacity: The number of rows to allocate, so that later rows can join without a copy.
        """
        # A job's `cached_ids` are its prompt and all generated tokens but the latest, which the
        # next step will feed. `cached_length` is `len(cached_ids)`.
        lengths = [job.cached_length for job in jobs]
        width = max(lengths)
        rows = []
        for job in jobs:
            cached_ids = job.cached_ids
            padding_id = cached_ids[-1]  # Any token would do, since no real token attends to it.
            rows.append(cached_ids + [padding_id] * (width - len(cached_ids)))
        prompt_lengths = [len(job.prompt_ids) for job in jobs]
        cache, logits = prefix.prefill(rows, prompt_lengths, CHUNK_TOKENS)
        self._join(cache, lengths, capacity)
        self.lengths += lengths
        return logits

    def _join(self, prefilled: Cache, lengths: list[int], capacity: int) -> None:
        """Append the rows of a prefilled cache to the batch. They arrive padded on the right."""
        if len(set(lengths)) > 1:
            caches.move_padding_to_the_left(prefilled, lengths)
        if self.cache is None:
            self.cache = prefilled
            # Only the full-attention layers of the cache grow without limit. Replace each with a
            # `GrowingLayer`, which preallocates space for new tokens and rows.
            caches.replace_full_layers(prefilled, partial(caches.GrowingLayer, capacity=capacity))
        else:
            caches.join_rows(
                self.cache, prefilled, width=max(self.lengths + lengths), capacity=capacity
            )

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Feed a token to each row. Return the logits [rows, V] and read-out states [rows, d]."""
        device = self.runner.device
        width = max(self.lengths)
        lengths = send_to_device(torch.tensor(self.lengths), device)[:, None]
        # The mask has a column for each cached position, and one for the new token.
        padding_lengths = width - lengths  # [rows, 1]
        is_real_token = torch.arange(width + 1, device=device) >= padding_lengths
        logits, states, _cache = self.runner.forward(
            tokens[:, None],
            keep=1,
            cache=self.cache,
            generated=True,  # The tokens come after the prompt, so any steering applies.
            position_ids=lengths,  # A row with n tokens gets its next one at position n.
            attention_mask=is_real_token.long(),
        )
        self.lengths = [length + 1 for length in self.lengths]
        return logits[:, 0], states[:, 0]

    def keep(self, order: list[int]) -> None:
        """Keep only the rows that `order` lists, in that order.

        The rows are moved in place, so a row must either stay where it is or move from the end of
        the batch into a gap. For example, if row 1 of four rows leaves, `order` is [0, 3, 2].
        """
        if not order:
            self.clear()
            return
        if len(order) == len(self.lengths):  # No row leaves, so none moves.
            return
        old_width = max(self.lengths)
        self.lengths = [self.lengths[row] for row in order]
        width = max(self.lengths)
        # `trim` drops the columns on the left that are now padding in every row.
        caches.keep_rows(self.cache, order, trim=old_width - width, width=width)


class PagedBatch(PaddedBatch):
    """A batch whose full-attention layers keep their keys and values in pages, with no padding.

    Sliding-window and recurrent layers stay as they are in a `PaddedBatch`.

    Attributes:
        page: The number of tokens in a page.
        pages: The record of which row owns which page.
    """

    def __init__(self, runner: ModelRunner, page: int) -> None:
        self.page = page
        super().__init__(runner)

    def clear(self) -> None:
        super().clear()
        if hasattr(self, "pages"):  # The attribute is missing when the constructor calls `clear`.
            # `Pages` and its layers refer to each other. Break this cycle, so that their memory is
            # freed now, and not at the next garbage collection.
            self.pages.layers = []
        self.pages: Pages = Pages(self.page)

    def _join(self, prefilled: Cache, lengths: list[int], capacity: int) -> None:
        """Copy the rows of a prefilled cache into pages, and append its other layers as usual."""
        # Collect these layers first, since `replace_full_layers` takes them out of `prefilled`.
        full_attention_layers = caches.full_layers(prefilled)
        if self.cache is None:
            self.cache = prefilled
            make_layer = partial(PagedLayer, pages=self.pages)
            self.pages.layers = caches.replace_full_layers(prefilled, make_layer)
        else:  # `join_rows` skips the paged layers, which `pages.add` fills below.
            caches.join_rows(
                self.cache, prefilled, width=max(self.lengths + lengths), capacity=capacity
            )
        self.pages.add(full_attention_layers, lengths, first_row=len(self.lengths))

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        self.pages.begin_step(self.lengths)
        return super().step(tokens)

    def keep(self, order: list[int]) -> None:
        # If no row stays, the base class calls `clear`. If all rows stay, nothing changes.
        if 0 < len(order) < len(self.lengths):
            self.pages.keep(order, old_row_count=len(self.lengths))
        super().keep(order)


class SingleRowBatch:
    """A batch of one row, which is slow but works with any causal model.

    `runner.mode` says how this model can be decoded. "alone" means one row at a time, with the
    model's default cache. "uncached" means without a cache, so every step feeds the whole row
    again. The methods are documented in `PaddedBatch`. Here, `add` ignores `prefix` and `capacity`.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.use_cache = runner.mode == "alone"
        self.clear()

    def clear(self) -> None:
        self.cache: Cache = None
        self.ids: list[int] = []
        self.prompt_length = 0

    def add(self, jobs: Sequence[Job], prefix: SharedPrefix, capacity: int) -> Tensor:
        (job,) = jobs
        self.prompt_length = len(job.prompt_ids)
        logits, _states = self._feed(job.cached_ids)
        return logits

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return self._feed(tokens.tolist())

    def keep(self, order: list[int]) -> None:
        if not order:
            self.clear()

    def _feed(self, tokens: list[int]) -> tuple[Tensor, Tensor]:
        """Append tokens to the row, and return the last one's logits [1, V] and state [1, d]."""
        self.ids += tokens
        ids_to_feed = self.ids if self.cache is None else tokens
        start = len(self.ids) - len(ids_to_feed)
        # Mark the positions after the prompt, since steering applies only to them.
        is_generated = generated_positions([self.prompt_length], start, len(ids_to_feed))
        logits, states, cache = self.runner.forward(
            torch.tensor([ids_to_feed]),
            keep=1,
            cache=self.cache,
            use_cache=self.use_cache,
            generated=is_generated,
        )
        self.cache = cache if self.use_cache else None
        return logits[:, 0], states[:, 0]
