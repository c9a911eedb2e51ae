"""Keys and values in pages of a few tokens, so that a row holds no more than its own length.

A step attends to every page in one product, and then merges each row's pages by their share of
the softmax. So its number of kernels depends neither on the rows nor on their lengths.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad
from transformers.cache_utils import DynamicLayer

from lm_eval_uspace.model.memory import send_to_device

# A row wastes half a page. Smaller ones make the products too small to be fast.
PAGE_TOKENS = 64
# Free pages in a pool that has just been resized, as a share of those in use.
SPARE_SHARE = 1 / 16
# Values that a CPU widens to float32 at a time, few enough to stay in its cache.
WIDENED_AT_ONCE = 2**18


class PagedLayer(DynamicLayer):
    """One layer's pools of keys and of values, each [pages, heads, tokens, size]."""

    def __init__(self, source: DynamicLayer, pages: "Pages") -> None:
        super().__init__()
        self.__dict__.update(source.__dict__)
        self.pages = pages
        self.pools = [
            one.new_empty(0, one.shape[1], pages.size, one.shape[3])
            for one in (source.keys, source.values)
        ]
        self.keys = self.values = None

    def get_seq_length(self) -> int:
        """Masks are made as for rows that are padded on the left."""
        return self.pages.width

    def update(
        self, keys: Tensor, values: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """The keys carry their `PageIndex`, by which `attention.py` knows them for pages."""
        index = self.pages.index_on(keys.device)
        for pool, new in zip(self.pools, (keys, values), strict=True):
            pool[index.last_page, :, index.last_place] = new[:, :, 0]
        keys, values = (pool[: len(index.owner)] for pool in self.pools)
        vars(keys)["page_index"] = index
        return keys, values

    def resize(self, kept: int, needed: int) -> None:
        """Make space for `needed` pages, of which the first `kept` stay."""
        if needed <= len(self.pools[0]) <= needed * (1 + 2 * SPARE_SHARE) + 1:
            return
        for place, old in enumerate(self.pools):
            self.pools[place] = old.new_empty(math.ceil(needed * (1 + SPARE_SHARE)), *old.shape[1:])
            self.pools[place][:kept] = old[:kept]


class Pages:
    """Which row owns which page, alike in every layer. Those in use lie at a pool's start."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layers: list[PagedLayer] = []
        self.owner = np.zeros(0, np.int64)
        self.first = np.zeros(0, np.int64)
        """The position in its row of each page's first token."""
        self.lengths = np.zeros(0, np.int64)
        self.width = 0
        self._indexes: dict[torch.device, PageIndex] = {}

    def add(self, sources: list[DynamicLayer], lengths: list[int], first_row: int) -> None:
        """Append rows from a prefilled cache, which is padded on the right."""
        starts = np.arange(0, max(lengths), self.size)
        rows, numbers = np.nonzero(starts < np.array(lengths)[:, None])
        new = self._append(rows + first_row, starts[numbers])
        for layer, source in zip(self.layers, sources, strict=True):
            for pool, tensor in zip(layer.pools, (source.keys, source.values), strict=True):
                whole = pad(tensor, (0, 0, 0, len(starts) * self.size - tensor.shape[2]))
                pool[new] = whole.unflatten(2, (-1, self.size))[rows, :, numbers]

    def keep(self, order: list[int], before: int) -> None:
        """Keep the rows in `order`, of `before` rows. The last pages fill the gaps."""
        renumbered = np.full(before, -1)
        renumbered[order] = np.arange(len(order))
        owner = renumbered[self.owner]
        count = int((owner >= 0).sum())
        gaps, last = np.flatnonzero(owner[:count] < 0), count + np.flatnonzero(owner[count:] >= 0)
        owner[gaps], self.first[gaps] = owner[last], self.first[last]
        self.owner, self.first = owner[:count], self.first[:count]
        for layer in self.layers:
            for pool in layer.pools:
                pool[gaps] = pool[last]
            layer.resize(count, count)

    def begin_step(self, lengths: list[int]) -> None:
        """Give a new page to each row that has filled its last."""
        self.lengths, self.width, self._indexes = np.array(lengths), max(lengths), {}
        full = np.flatnonzero(self.lengths % self.size == 0)
        if len(full):
            new = self._append(full, self.lengths[full])
            for layer in self.layers:
                for pool in layer.pools:
                    pool[new].zero_()  # A weight of 0 does not hide a NaN that was left there.

    def index_on(self, device: torch.device) -> "PageIndex":
        if device not in self._indexes:
            self._indexes[device] = PageIndex.of(self, device)
        return self._indexes[device]

    def _append(self, owner: np.ndarray, first: np.ndarray) -> slice:
        before = len(self.owner)
        self.owner, self.first = np.append(self.owner, owner), np.append(self.first, first)
        for layer in self.layers:
            layer.resize(before, len(self.owner))
        return slice(before, len(self.owner))


@dataclass
class PageIndex:
    """Where one step reads and writes, for n pages of p tokens and r rows."""

    owner: Tensor
    """[n]"""
    last_page: Tensor
    """[r] With `last_place`, where the step's own token goes."""
    last_place: Tensor
    table: Tensor
    """[r, most] Each row's pages in their order, filled up with n."""
    by_row: Tensor
    """[n] The table without its filling. Each row's part begins at its `offsets`."""
    offsets: Tensor
    columns: Tensor
    """[n, p] Each token's column in the model's mask. Past a row's end, it is past `width`."""
    width: int
    _hidden: tuple[Tensor | None, Tensor] | None = None

    @classmethod
    def of(cls, pages: Pages, device: torch.device) -> "PageIndex":
        lengths, count, size = pages.lengths, len(pages.owner), pages.size
        rows, counts = np.arange(len(lengths)), lengths // size + 1
        table = np.full((len(lengths), counts.max()), count)
        table[pages.owner, pages.first // size] = np.arange(count)
        arrays = {
            "owner": pages.owner,
            "last_page": table[rows, counts - 1],
            "last_place": lengths % size,
            "table": table,
            "by_row": table[table < count],
            "offsets": np.cumsum(counts) - counts,
            "columns": pages.width - lengths[pages.owner] + pages.first,
        }
        sent = {
            name: send_to_device(torch.from_numpy(array), device) for name, array in arrays.items()
        }
        sent["columns"] = sent["columns"][:, None] + torch.arange(size, device=device)
        return cls(**sent, width=pages.width, _hidden=None)

    def attend(
        self, query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float
    ) -> Tensor:
        """`query` and the result are [r, key heads, query heads of each, size]."""
        scores = _product(query[self.owner], keys.mT).mul_(scale)
        scores.masked_fill_(self._hidden_by(mask), torch.finfo(scores.dtype).min)
        by_page = scores.logsumexp(-1)
        by_row = pad(by_page, (0, 0, 0, 0, 0, 1), value=-math.inf)[self.table].logsumexp(1)
        shares = (by_page - by_row[self.owner]).exp_()
        parts = _product(scores.softmax(-1), values).mul_(shares[..., None])
        # Unlike index_add, it sums in the same order in every run on a GPU.
        sums = embedding_bag(self.by_row, parts.flatten(1), self.offsets, mode="sum")
        return sums.unflatten(1, parts.shape[1:]).to(query.dtype)

    def _hidden_by(self, mask: Tensor | None) -> Tensor:
        """The model's own mask is obeyed, as it may hide more than padding. Layers share it."""
        if self._hidden is None or self._hidden[0] is not mask:
            hidden = self.columns > self.width
            if mask is not None:
                rows = mask[:, 0, 0].expand(len(self.table), -1)
                hidden |= ~rows[self.owner[:, None], self.columns.clamp(max=self.width)]
            self._hidden = mask, hidden[:, None, None]
        return self._hidden[1]


def _product(left: Tensor, pool: Tensor) -> Tensor:
    """In float32, as fused attention has it: bfloat16 would round a score of 100 by a quarter."""
    if pool.dtype == torch.float32:
        return left @ pool
    if pool.is_cuda and torch.__version__ >= "2.8":
        pair = left.to(pool.dtype).flatten(0, 1), pool.flatten(0, 1)
        return torch.bmm(*pair, out_dtype=torch.float32).unflatten(0, pool.shape[:2])
    step = max(1, WIDENED_AT_ONCE // pool[0].numel()) if pool.is_cpu else len(pool)
    pieces = zip(left.float().split(step), pool.split(step), strict=True)
    return torch.cat([some @ pages.float() for some, pages in pieces])
