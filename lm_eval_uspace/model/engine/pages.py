"""A key-value cache in pages of a few tokens, so that a row takes no more than its own length.

This is paged attention in plain torch, and `PagedBatch` uses it. Three classes work together:

- `PagedLayer` holds one layer's keys and values, in two pools of pages.
- `Pages` records on the host which row owns which page. That is the same in every layer.
- `PageIndex` is that record as tensors on a device, for one step. It computes the attention.

With pages of 4 tokens, a row 0 of 6 tokens and a row 1 of 3 tokens could lie like this:

    page             0  1  2
    owner            0  1  0
    first_position   0  0  4

A step attends to every page in one product, and then merges each row's pages by their share of the
softmax. So a step takes the same number of torch calls, whatever the rows and their lengths.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad
from transformers.cache_utils import DynamicLayer

from lm_eval_uspace.model.memory import send_to_device

# Tokens in a page. A row leaves half a page empty on average, but smaller pages are too slow.
PAGE_TOKENS = 64
# Free pages in a pool that has just been resized, as a share of those in use.
SPARE_SHARE = 1 / 16
# Values that a CPU widens to float32 at a time, few enough to stay in its cache.
WIDENED_AT_ONCE = 2**18


class PagedLayer(DynamicLayer):
    """One layer of a transformers cache, which keeps its keys and values in pages.

    Attributes:
        pools: The pool of keys and the pool of values, each [pages, heads, page size, head size].
            The pages in use come first, and a few spare ones follow.
    """

    def __init__(self, source: DynamicLayer, pages: "Pages") -> None:
        """Take a prefilled layer's settings, with empty pools. `Pages.add` copies its tokens."""
        super().__init__()
        self.__dict__.update(source.__dict__)
        self.pages = pages
        self.pools = []
        for tensor in (source.keys, source.values):
            _rows, heads, _tokens, head_size = tensor.shape
            self.pools.append(tensor.new_empty(0, heads, pages.page_size, head_size))
        self.keys = None
        self.values = None

    def get_seq_length(self) -> int:
        """Return the longest row's length, so that the model makes masks as for left padding."""
        return self.pages.width

    def update(
        self, keys: Tensor, values: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Store each row's one new token, and return the pages in use. The model calls this.

        The model hands the result on to our attention function (attention.py). That recognises
        pages by the attribute `page_index`, which is attached to the keys here.
        """
        index = self.pages.index_on(keys.device)
        for pool, new in zip(self.pools, (keys, values), strict=True):
            pool[index.last_page, :, index.new_token_slot] = new[:, :, 0]
        key_pages, value_pages = (pool[: len(index.owner)] for pool in self.pools)
        # This sets an attribute on the tensor.
        vars(key_pages)["page_index"] = index
        return key_pages, value_pages

    def resize(self, kept: int, needed: int) -> None:
        """Grow or shrink the pools to suit `needed` pages, of which the first `kept` hold data."""
        # Resizing copies a pool, so it shrinks only once it has twice the usual spare pages.
        # The 1 allows for `page_count` being rounded up.
        largest_tolerated = needed * (1 + 2 * SPARE_SHARE) + 1
        if needed <= len(self.pools[0]) <= largest_tolerated:
            return
        page_count = math.ceil(needed * (1 + SPARE_SHARE))
        for number, old_pool in enumerate(self.pools):
            self.pools[number] = old_pool.new_empty(page_count, *old_pool.shape[1:])
            self.pools[number][:kept] = old_pool[:kept]


class Pages:
    """The record of which row owns which page, which keeps all paged layers in step with it.

    Attributes:
        page_size: The number of tokens in a page.
        layers: The layers whose pools this record describes.
        owner: [pages] The row that each page in use belongs to.
        first_position: [pages] The position in its row of each page's first token.
        lengths: [rows] The tokens that each row had when the current step began.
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
        # For each page that holds a real token: its row, and its number within that row.
        rows, page_numbers = np.nonzero(page_starts < np.array(lengths)[:, None])
        new_pages = self._append(rows + first_row, page_starts[page_numbers])
        padded_width = len(page_starts) * self.page_size
        for layer, source in zip(self.layers, sources, strict=True):
            for pool, tensor in zip(layer.pools, (source.keys, source.values), strict=True):
                # Fill up the last page, and cut into [rows, heads, pages, page size, head size].
                padded = pad(tensor, (0, 0, 0, padded_width - tensor.shape[2]))
                in_pages = padded.unflatten(2, (-1, self.page_size))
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
        # Of the first `kept_count` pages, those that are freed are the gaps. Just as many kept
        # pages lie beyond them, and these move.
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
        """Note the rows' lengths, and give a new page to each row that has filled its last."""
        self.lengths = np.array(lengths)
        self.width = max(lengths)
        self._indexes = {}
        full_rows = np.flatnonzero(self.lengths % self.page_size == 0)
        if len(full_rows):
            new_pages = self._append(full_rows, self.lengths[full_rows])
            for layer in self.layers:
                for pool in layer.pools:
                    # An attention weight of 0 does not hide a NaN that was left there.
                    pool[new_pages].zero_()

    def index_on(self, device: torch.device) -> "PageIndex":
        """Return the current step's index on a device. All layers there share it."""
        if device not in self._indexes:
            self._indexes[device] = PageIndex.from_pages(self, device)
        return self._indexes[device]

    def _append(self, owner: np.ndarray, first_position: np.ndarray) -> slice:
        """Record new pages, make space for them in every pool, and return where they lie."""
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

    A shorter row's unused entries hold the number of pages, which is one past the last page.
    """
    pages_by_row: Tensor
    """[pages] The used entries of `table`, one row after the other."""
    row_offsets: Tensor
    """[rows] Where each row's part of `pages_by_row` begins."""
    mask_columns: Tensor
    """[pages, page size] The column in the model's mask of each *slot*, or place for a token.

    The model makes its mask as if all rows were padded on the left to the longest.
    """
    width: int
    """The new tokens' column in that mask. A slot with a higher column is still empty."""
    # `_hidden_slots` keeps its latest argument and result here.
    _last_mask: Tensor | None = None
    _last_hidden_slots: Tensor | None = None

    @classmethod
    def from_pages(cls, pages: Pages, device: torch.device) -> "PageIndex":
        """Build the index for the step that `Pages.begin_step` has begun."""
        lengths = pages.lengths
        page_size = pages.page_size
        page_count = len(pages.owner)
        pages_per_row = lengths // page_size + 1  # With the new token.
        table = np.full((len(lengths), pages_per_row.max()), page_count)
        # A page's column in the table is its number within its row.
        table[pages.owner, pages.first_position // page_size] = np.arange(page_count)
        left_padding = pages.width - lengths
        first_columns = left_padding[pages.owner] + pages.first_position

        def on_device(array: np.ndarray) -> Tensor:
            return send_to_device(torch.from_numpy(array), device)

        return cls(
            owner=on_device(pages.owner),
            last_page=on_device(table[np.arange(len(lengths)), pages_per_row - 1]),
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

        As in flash attention, a softmax over a whole row equals a softmax within each page, times
        that page's share of the row's sum of exponentials. The sums are kept as logarithms.

        Args:
            query: [rows, heads, group, head size], where a group of query heads shares a key head.
            keys: [pages, heads, page size, head size], like `values`.
            mask: The model's mask [rows or 1, 1, 1, width + 1], True where a row may look.
            scale: The factor on the attention scores.

        Returns:
            A tensor of the shape of `query`.
        """
        # [pages, heads, group, page size]
        scores = _float32_product(query[self.owner], keys.mT).mul_(scale)
        # The lowest finite number, since with minus infinity a wholly hidden page would give NaN.
        scores.masked_fill_(self._hidden_slots(mask), torch.finfo(scores.dtype).min)
        page_log_sums = scores.logsumexp(-1)  # [pages, heads, group]
        # Append a page whose sum is 0, which the unused entries of the table point to.
        with_empty_page = pad(page_log_sums, (0, 0, 0, 0, 0, 1), value=-math.inf)
        row_log_sums = with_empty_page[self.table].logsumexp(1)  # [rows, heads, group]
        page_shares = (page_log_sums - row_log_sums[self.owner]).exp_()
        # [pages, heads, group, head size]
        page_outputs = _float32_product(scores.softmax(-1), values).mul_(page_shares[..., None])
        # Add up each row's pages. Unlike index_add, this sums in a fixed order on a GPU.
        row_outputs = embedding_bag(
            self.pages_by_row, page_outputs.flatten(1), self.row_offsets, mode="sum"
        )
        return row_outputs.unflatten(1, page_outputs.shape[1:]).to(query.dtype)

    def _hidden_slots(self, mask: Tensor | None) -> Tensor:
        """Return [pages, 1, 1, page size], True for slots that are empty or that the mask hides.

        The model's own mask is obeyed, as it may hide more than padding. Layers usually share one
        mask, so the result for the latest mask is kept.
        """
        if self._last_hidden_slots is None or self._last_mask is not mask:
            hidden = self.mask_columns > self.width
            if mask is not None:
                visible = mask[:, 0, 0].expand(len(self.table), -1)  # [rows, width + 1]
                # The clamp only keeps the index in range. The slots that it affects are hidden
                # already.
                hidden |= ~visible[self.owner[:, None], self.mask_columns.clamp(max=self.width)]
            self._last_mask = mask
            self._last_hidden_slots = hidden[:, None, None]
        return self._last_hidden_slots


def _float32_product(left: Tensor, pool: Tensor) -> Tensor:
    """Compute `left @ pool` for each page and head, with a result in float32.

    Fused attention kernels do the same, since in bfloat16 a score near 100 can be off by 0.25.
    """
    if pool.dtype == torch.float32:
        return left @ pool
    if pool.is_cuda and torch.__version__ >= "2.8":  # From then on, CUDA's bmm has `out_dtype`.
        left_matrices = left.to(pool.dtype).flatten(0, 1)
        product = torch.bmm(left_matrices, pool.flatten(0, 1), out_dtype=torch.float32)
        return product.unflatten(0, pool.shape[:2])
    pages_at_once = max(1, WIDENED_AT_ONCE // pool[0].numel()) if pool.is_cpu else len(pool)
    pieces = zip(left.float().split(pages_at_once), pool.split(pages_at_once), strict=True)
    return torch.cat([left_piece @ pool_piece.float() for left_piece, pool_piece in pieces])
