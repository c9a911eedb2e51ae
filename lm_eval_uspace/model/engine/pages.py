"""A key-value cache that is split into small pages, so that short rows need little memory.

This is paged attention in plain torch, and `PagedBatch` uses it. Three classes work together:

- `PagedLayer` holds one layer's keys and values, in two *pools*. In this module, a pool is a
  memory pool: one tensor that holds many pages.
- `Pages` records on the CPU which row of the batch owns which page. All layers share this record.
- `PageIndex` is that record as tensors on a device, for one step. It computes the attention.

A *slot* is the space for one token in a page. If a page has 4 slots, row 0 has 6 tokens and row 1
has 3 tokens, then the record could be:

    page             0  1  2
    owner            0  1  0
    first_position   0  0  4

A decoding step computes the attention within all pages at once, and then combines the results of
each row's pages. So a step needs no Python loop over the rows.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad
from transformers.cache_utils import DynamicLayer

from lm_eval_uspace.model.memory import send_to_device

# The number of tokens in a page. Larger pages waste more memory, and smaller pages are slower.
PAGE_TOKENS = 64
# A resized pool gets one spare page for every 16 pages in use, so that resizing is rare.
SPARE_SHARE = 1 / 16
# On a CPU, a pool is converted to float32 in chunks of this many numbers, which fit the CPU cache.
_CPU_CHUNK_SIZE = 2**18


class PagedLayer(DynamicLayer):
    """One layer of a transformers cache, which keeps its keys and values in pages.

    Attributes:
        pools: The pool of keys and the pool of values, each [pages, heads, page size, head size].
            The pages in use come first, and a few spare ones follow.
    """

    def __init__(self, source: DynamicLayer, pages: "Pages") -> None:
        """Take the place of `source`, a *prefilled* layer: one that was filled by reading prompts.

        The pools start empty. `Pages.add` later copies the keys and values of `source` into them.
        """
        super().__init__()
        self.__dict__.update(source.__dict__)  # Take over its dtype, device and so on.
        self.pages = pages
        self.pools = []
        for tensor in (source.keys, source.values):
            _rows, heads, _tokens, head_size = tensor.shape
            self.pools.append(tensor.new_empty(0, heads, pages.page_size, head_size))
        # The pools replace the base class's two tensors.
        self.keys = None
        self.values = None

    def get_seq_length(self) -> int:
        """Return the longest row's length, from which the model sizes its attention mask."""
        return self.pages.width

    def update(
        self, keys: Tensor, values: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Store each row's one new token, and return the pages in use. The model calls this.

        The model passes the result to our attention function in attention.py. That function also
        needs the `PageIndex`, so the returned keys carry it in an attribute named `page_index`.
        """
        index = self.pages.index_on(keys.device)
        for pool, new in zip(self.pools, (keys, values), strict=True):
            # `new` is [rows, heads, 1, head size]. The two index tensors are both [rows], so they
            # select one (page, slot) pair for each row.
            pool[index.last_page, :, index.new_token_slot] = new[:, :, 0]
        page_count = len(index.owner)
        key_pages, value_pages = (pool[:page_count] for pool in self.pools)
        # This means `key_pages.page_index = index`, which mypy would reject on a Tensor.
        vars(key_pages)["page_index"] = index
        return key_pages, value_pages

    def resize(self, kept: int, needed: int) -> None:
        """Grow or shrink the pools to fit `needed` pages, preserving the first `kept` pages."""
        # Resizing costs a copy, so a pool shrinks only once it has twice the usual spare pages.
        rounding_allowance = 1  # A pool's size is rounded up to whole pages.
        largest_tolerated = needed * (1 + 2 * SPARE_SHARE) + rounding_allowance
        if needed <= len(self.pools[0]) <= largest_tolerated:
            return
        page_count = math.ceil(needed * (1 + SPARE_SHARE))
        for number, old_pool in enumerate(self.pools):
            self.pools[number] = old_pool.new_empty(page_count, *old_pool.shape[1:])
            self.pools[number][:kept] = old_pool[:kept]


class Pages:
    """The record of which row owns which page. Its methods also update every layer's pools.

    Attributes:
        page_size: The number of tokens in a page.
        layers: The layers whose pools this record describes.
        owner: [pages] The row that each page in use belongs to.
        first_position: [pages] The position in its row of each page's first token.
        lengths: [rows] The number of tokens that each row had when the current step began.
        width: The largest of `lengths`.
    """

    def __init__(self, page_size: int) -> None:
        self.page_size = page_size
        self.layers: list[PagedLayer] = []
        self.owner = np.zeros(0, np.int64)
        self.first_position = np.zeros(0, np.int64)
        self.lengths = np.zeros(0, np.int64)
        self.width = 0
        self._indexes: dict[torch.device, PageIndex] = {}

    def add(self, sources: list[DynamicLayer], lengths: list[int], first_row: int) -> None:
        """Copy new rows from a prefilled cache into new pages.

        Args:
            sources: The prefilled layer for each of `layers`. Its rows are padded on the right.
            lengths: The number of real tokens in each new row.
            first_row: The number that the first new row gets in the batch.
        """
        page_starts = np.arange(0, max(lengths), self.page_size)
        needs_page = page_starts < np.array(lengths)[:, None]  # [new rows, pages of longest row]
        rows, page_numbers = np.nonzero(needs_page)  # Both are [new pages].
        new_pages = self._append(rows + first_row, page_starts[page_numbers])
        padded_width = len(page_starts) * self.page_size
        for layer, source in zip(self.layers, sources, strict=True):
            for pool, tensor in zip(layer.pools, (source.keys, source.values), strict=True):
                # `tensor` is [rows, heads, tokens, head size]. Pad its tokens to whole pages.
                padded = pad(tensor, (0, 0, 0, padded_width - tensor.shape[2]))
                # [rows, heads, pages, page size, head size]
                in_pages = padded.unflatten(2, (-1, self.page_size))
                # The two index arrays select one (row, page) pair for each new page, which gives
                # [new pages, heads, page size, head size].
                pool[new_pages] = in_pages[rows, :, page_numbers]

    def keep(self, order: list[int], old_row_count: int) -> None:
        """Keep the rows that `order` lists, renumbered in that order, and free the others' pages.

        The last pages in use move into the gaps, so that those in use stay at a pool's start.
        """
        new_row_number = np.full(old_row_count, -1)  # It stays -1 for a row that leaves.
        new_row_number[order] = np.arange(len(order))
        owner = new_row_number[self.owner]
        is_kept = owner >= 0
        kept_count = int(is_kept.sum())
        # A gap is a freed page before index `kept_count`. There is one kept page at or after that
        # index for each gap, and it moves into the gap.
        gaps = np.flatnonzero(~is_kept[:kept_count])
        moving = kept_count + np.flatnonzero(is_kept[kept_count:])
        owner[gaps] = owner[moving]
        self.first_position[gaps] = self.first_position[moving]
        self.owner = owner[:kept_count]
        self.first_position = self.first_position[:kept_count]
        for layer in self.layers:
            for pool in layer.pools:
                pool[gaps] = pool[moving]
            layer.resize(kept=kept_count, needed=kept_count)

    def begin_step(self, lengths: list[int]) -> None:
        """Store the rows' lengths, and give a new page to each row whose last page is full."""
        self.lengths = np.array(lengths)
        self.width = max(lengths)
        self._indexes = {}
        full_rows = np.flatnonzero(self.lengths % self.page_size == 0)
        if len(full_rows):
            new_pages = self._append(full_rows, self.lengths[full_rows])
            for layer in self.layers:
                for pool in layer.pools:
                    # Uninitialised memory may hold NaN. Masking the empty slots would not remove
                    # it from the output, since an attention weight of 0 times NaN is NaN. (`add`
                    # needs no such step, because it writes every slot of its new pages.)
                    pool[new_pages] = 0

    def index_on(self, device: torch.device) -> "PageIndex":
        """Return the current step's `PageIndex`, which all layers on `device` share."""
        if device not in self._indexes:
            self._indexes[device] = PageIndex.from_pages(self, device)
        return self._indexes[device]

    def _append(self, owner: np.ndarray, first_position: np.ndarray) -> slice:
        """Record new pages, make space for them in every pool, and return their indices."""
        old_count = len(self.owner)
        self.owner = np.append(self.owner, owner)
        self.first_position = np.append(self.first_position, first_position)
        for layer in self.layers:
            layer.resize(kept=old_count, needed=len(self.owner))
        return slice(old_count, len(self.owner))


@dataclass
class PageIndex:
    """Where one step reads and writes in the pools, as tensors on one device."""

    owner: Tensor
    """[pages] The row that each page belongs to."""
    last_page: Tensor
    """[rows] The page that takes each row's new token."""
    new_token_slot: Tensor
    """[rows] The new token's place within that page."""
    table: Tensor
    """[rows, most pages of a row] Each row's pages in order.

    Shorter rows are padded with the total number of pages, an index that no real page has. The
    example at the top of this file has 3 pages, and its table is [[0, 2], [1, 3]].
    """
    pages_by_row: Tensor
    """[pages] `table`, flattened and without its padding. In the example, this is [0, 2, 1]."""
    row_offsets: Tensor
    """[rows] Where each row's part of `pages_by_row` begins. In the example, this is [0, 2]."""
    mask_columns: Tensor
    """[pages, page size] For each slot, the matching column of the model's attention mask.

    The model makes its mask as if all rows were padded on the left to the longest.
    """
    width: int
    """The longest row's length before this step, and thus the mask's column for the new tokens.

    A slot with a higher column is still empty.
    """
    # `_hidden_slots` keeps its latest argument and result here.
    _last_mask: Tensor | None = None
    _last_hidden_slots: Tensor | None = None

    @classmethod
    def from_pages(cls, pages: Pages, device: torch.device) -> "PageIndex":
        """Build the index for the step that `Pages.begin_step` has begun."""
        lengths = pages.lengths
        page_size = pages.page_size
        page_count = len(pages.owner)
        pages_per_row = lengths // page_size + 1  # This includes the page of the new token.
        table = np.full((len(lengths), pages_per_row.max()), page_count)
        # A page's column in the table is its number within its row.
        table[pages.owner, pages.first_position // page_size] = np.arange(page_count)
        last_page = table[np.arange(len(lengths)), pages_per_row - 1]  # [rows]
        left_padding = pages.width - lengths  # [rows]
        # [pages] The mask's column for the first slot of each page.
        first_columns = left_padding[pages.owner] + pages.first_position

        def on_device(array: np.ndarray) -> Tensor:
            return send_to_device(torch.from_numpy(array), device)

        return cls(
            owner=on_device(pages.owner),
            last_page=on_device(last_page),
            new_token_slot=on_device(lengths % page_size),
            table=on_device(table),
            pages_by_row=on_device(table[table < page_count]),
            row_offsets=on_device(np.cumsum(pages_per_row) - pages_per_row),
            mask_columns=on_device(first_columns)[:, None] + torch.arange(page_size, device=device),
            width=pages.width,
        )

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        """Compute each row's attention over its own pages.

        As in flash attention, the softmax is computed within each page, and then multiplied by

            page share = (sum of exp(score) in the page) / (sum of exp(score) in the whole row).

        That equals the softmax over the whole row. The sums are kept as logarithms.

        Args:
            query: [rows, heads, group, head size], where a group of query heads shares a key head.
            keys: [pages, heads, page size, head size], like `values`.
            mask: The model's mask [rows or 1, 1, 1, width + 1], True for the tokens that a row may
                attend to. None means that a row may attend to all its tokens.
            scale: The factor on the attention scores.

        Returns:
            A tensor of the shape of `query`.
        """
        # [pages, heads, group, page size]
        scores = _float32_product(query[self.owner], keys.mT).mul_(scale)
        # Masking with minus infinity would give NaN in a page whose slots are all masked.
        scores.masked_fill_(self._hidden_slots(mask), torch.finfo(scores.dtype).min)
        page_log_sums = scores.logsumexp(-1)  # [pages, heads, group]
        # The padding in `table` points one past the last page. Append a page there whose sum is 0.
        one_more_page = (0, 0, 0, 0, 0, 1)  # `pad` takes (before, after) pairs, last axis first.
        with_empty_page = pad(page_log_sums, one_more_page, value=-math.inf)
        row_log_sums = with_empty_page[self.table].logsumexp(1)  # [rows, heads, group]
        page_shares = (page_log_sums - row_log_sums[self.owner]).exp_()
        # [pages, heads, group, head size]
        page_outputs = _float32_product(scores.softmax(-1), values).mul_(page_shares[..., None])
        # Add up each row's pages. Unlike `index_add`, `embedding_bag` is deterministic on a GPU.
        row_outputs = embedding_bag(
            self.pages_by_row, page_outputs.flatten(1), self.row_offsets, mode="sum"
        )
        return row_outputs.unflatten(1, page_outputs.shape[1:]).to(query.dtype)

    def _hidden_slots(self, mask: Tensor | None) -> Tensor:
        """Return which slots the attention must ignore, as [pages, 1, 1, page size].

        A slot is hidden from the attention if it is empty, or if `mask` excludes its token.

        Pages hold no left padding, but `mask` is still needed: a layer may cache all tokens and
        apply a sliding window only through the mask.

        Layers usually share one mask, so the result for the latest mask is cached.
        """
        if self._last_hidden_slots is None or self._last_mask is not mask:
            is_ignored = self.mask_columns > self.width  # The empty slots.
            if mask is not None:
                visible = mask[:, 0, 0].expand(len(self.table), -1)  # [rows, width + 1]
                # The columns of empty slots lie beyond the mask. Those slots are already ignored,
                # so any valid column will do for them.
                columns = self.mask_columns.clamp(max=self.width)
                is_ignored |= ~visible[self.owner[:, None], columns]
            self._last_mask = mask
            self._last_hidden_slots = is_ignored[:, None, None]
        return self._last_hidden_slots


def _float32_product(left: Tensor, pool: Tensor) -> Tensor:
    """Compute `left @ pool` for each page and head, with a result in float32.

    bfloat16 is too coarse for the result: it rounds an attention score near 100 by up to 0.25.
    """
    if pool.dtype == torch.float32:
        return left @ pool
    # torch 2.8 added `out_dtype`, for CUDA only. `__version__` compares as a version, not as text.
    if pool.is_cuda and torch.__version__ >= "2.8":
        # `bmm` needs two inputs of one dtype, and `left` is much smaller to convert than the pool.
        left_matrices = left.to(pool.dtype).flatten(0, 1)
        product = torch.bmm(left_matrices, pool.flatten(0, 1), out_dtype=torch.float32)
        return product.unflatten(0, pool.shape[:2])
    # Without `out_dtype`, both inputs must be converted to float32.
    pages_at_once = max(1, _CPU_CHUNK_SIZE // pool[0].numel()) if pool.is_cpu else len(pool)
    pieces = zip(left.float().split(pages_at_once), pool.split(pages_at_once), strict=True)
    return torch.cat([left_piece @ pool_piece.float() for left_piece, pool_piece in pieces])
