"""Operations that let rows join and leave a transformers `Cache` while the others go on decoding.

batch.py calls these. A cache has one layer object for each block, of one of these kinds:

- full: keeps the keys and values of every token, each as [rows, heads, tokens, head size].
- sliding: keeps the same, but only for the latest tokens.
- recurrent: keeps states of a fixed size, as linear attention does.
- paged: keeps every token in pages. Its rows are added and removed by pages.py, and not here.
- empty: keeps nothing.

A *column* is one position along the token axis. Rows of different lengths are padded on the left,
so that their latest tokens share a column. The *width* of a cache is its number of columns, which
is the length of its longest row. A cache is *prefilled* once the model has read the prompts.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

# How many free columns a `GrowingLayer` leaves after the last token. Each step fills one, and only
# when all are filled must the layer be copied into larger buffers.
HEADROOM = 128
# The attributes in which a recurrent layer keeps its states.
RECURRENT_STATES = ("conv_states", "recurrent_states")
# The kind of each layer class that we know. Classes are matched by their exact name, since a
# subclass may hold further state that we would fail to move.
KIND_OF_CLASS = {
    "DynamicLayer": "full",
    "GrowingLayer": "full",
    "PagedLayer": "paged",
    "DynamicSlidingWindowLayer": "sliding",
    "LinearAttentionLayer": "recurrent",
    "DummyLayer": "empty",
}
Layer = TypeVar("Layer", bound=DynamicLayer)


class GrowingLayer(DynamicLayer):
    """A full layer whose keys and values are views of larger, preallocated buffers.

    A decoding step writes into a free column. In contrast, transformers' `DynamicLayer` copies all
    keys and values at each step, to concatenate them with the new token's.

    Attributes:
        buffers: The key buffer and the value buffer, each [capacity, heads, columns, head size].
        rows: How many rows of the buffers are in use, counted from the first.
        start: The first column in use.
        end: The column after the last one in use.
    """

    keys: Tensor
    values: Tensor

    def __init__(self, prefilled: DynamicLayer, capacity: int) -> None:
        """Take over a prefilled layer, with space for `capacity` rows."""
        super().__init__()
        self.__dict__.update(prefilled.__dict__)  # Its keys and values, dtype, device and so on.
        self.rows = len(self.keys)
        self._allocate(capacity, width=self.keys.shape[2])

    def update(
        self, keys: Tensor, values: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Append new tokens' keys and values, and return all so far. The model calls this."""
        new_tokens = keys.shape[2]
        _capacity, _heads, buffer_columns, _head_size = self.buffers[0].shape
        if self.end + new_tokens > buffer_columns:
            # Allocating only the rows in use frees the memory of rows that have left. `join`
            # allocates again if it needs more rows.
            self._allocate(capacity=self.rows, width=self.end - self.start, new_tokens=new_tokens)
        columns = slice(self.end, self.end + new_tokens)
        self.end += new_tokens
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[: self.rows, :, columns] = new
        self._update_views()
        return self.keys, self.values

    def join(self, other: DynamicLayer, capacity: int) -> None:
        """Append another layer's rows. Any new buffers get space for at least `capacity` rows."""
        other_rows, _heads, other_width, _head_size = other.keys.shape
        total_rows = self.rows + other_rows
        width = self.end - self.start
        if total_rows > len(self.buffers[0]) or other_width > width:
            self._allocate(max(capacity, total_rows), width=max(width, other_width))
        new_rows = slice(self.rows, total_rows)
        first_token = self.end - other_width  # The new rows must also end at column `self.end`.
        for buffer, tensor in zip(self.buffers, (other.keys, other.values), strict=True):
            # Zero the padding. The buffer may hold a NaN here, which the attention mask would not
            # hide, since 0 * NaN is NaN.
            buffer[new_rows, :, self.start : first_token] = 0
            buffer[new_rows, :, first_token : self.end] = tensor
        self.rows = total_rows
        self._update_views()

    def keep(self, order: list[int], trim: int) -> None:
        """Keep the rows that `order` lists, and drop the first `trim` columns.

        Row `order[i]` is copied to row i in place. To ensure that no row is overwritten before it
        is read, `order[i]` must be either i or at least `len(order)`. For example, if row 1 of four
        rows leaves, `order` is [0, 3, 2]: the last row fills the gap.
        """
        for new_row, old_row in enumerate(order):
            if old_row != new_row:
                for tensor in (self.keys, self.values):
                    tensor[new_row, :, trim:] = tensor[old_row, :, trim:]
        self.start += trim
        self.rows = len(order)
        self._update_views()

    def _allocate(self, capacity: int, width: int, new_tokens: int = 0) -> None:
        """Copy the rows into new buffers, padded to `width`, with space for more tokens after."""
        self.buffers = []
        columns = width + new_tokens + HEADROOM
        for old in (self.keys, self.values):
            _rows, heads, old_width, head_size = old.shape
            buffer = old.new_empty(max(capacity, self.rows), heads, columns, head_size)
            padding = width - old_width
            buffer[: self.rows, :, :padding] = 0
            buffer[: self.rows, :, padding:width] = old
            self.buffers.append(buffer)
        self.start = 0
        self.end = width
        self._update_views()

    def _update_views(self) -> None:
        key_buffer, value_buffer = self.buffers
        self.keys = key_buffer[: self.rows, :, self.start : self.end]
        self.values = value_buffer[: self.rows, :, self.start : self.end]


def can_join_rows(cache: Cache) -> bool:
    """Return whether all layers are of known kinds, so that rows can join and leave."""
    return all(type(layer).__name__ in KIND_OF_CLASS for layer in cache.layers)


def has_only_full_layers(cache: Cache) -> bool:
    """Return whether every layer is full or empty.

    Only such a cache can be prefilled from prompts that are padded on the right. A full layer lets
    us remove the padding afterwards. In a sliding layer the padding would push out real tokens, and
    a recurrent layer would mix the padding into its state.

    The cache need not be prefilled, but `can_join_rows(cache)` must be true.
    """
    # `_kind` is not used here, since it would call a sliding layer "empty" until it is prefilled.
    return all(KIND_OF_CLASS[type(layer).__name__] in ("full", "empty") for layer in cache.layers)


def full_layers(cache: Cache) -> list[DynamicLayer]:
    """Return the full layers of a prefilled cache."""
    return [layer for layer in cache.layers if _kind(layer) == "full"]


def replace_full_layers(cache: Cache, make_layer: Callable[[DynamicLayer], Layer]) -> list[Layer]:
    """Replace each full layer of a prefilled cache by `make_layer(layer)`. Return the new ones."""
    new_layers = []
    for index, layer in enumerate(cache.layers):
        if _kind(layer) == "full":
            cache.layers[index] = make_layer(layer)
            new_layers.append(cache.layers[index])
    return new_layers


def move_padding_to_the_left(cache: Cache, lengths: list[int]) -> None:
    """Shift each row of a cache that was padded on the right, so that it ends in the last column.

    Args:
        lengths: The number of real tokens in each row.
    """
    width = max(lengths)
    shifts = width - torch.tensor(lengths)
    # [rows, width]: the old column that each new column is copied from. With width 5, a row of 3
    # tokens gets [0, 0, 0, 1, 2]. Its new padding thus repeats its first token, which is harmless,
    # since the attention mask hides any finite value.
    source_columns = (torch.arange(width) - shifts[:, None]).clamp(min=0)
    for layer in full_layers(cache):
        index = source_columns[:, None, :, None].to(layer.keys.device)  # [rows, 1, width, 1]
        layer.keys = layer.keys.take_along_dim(index, dim=2)
        layer.values = layer.values.take_along_dim(index, dim=2)


def join_rows(cache: Cache, other: Cache, *, width: int, capacity: int) -> None:
    """Append the rows of `other` to a cache whose full layers are `GrowingLayer`s.

    Args:
        width: The length of the longest row in either cache.
        capacity: The number of rows to keep space for.
    """
    for layer, other_layer in zip(cache.layers, other.layers, strict=True):
        kind = _kind(layer)
        if kind == "full":
            layer.join(other_layer, capacity)
        elif kind == "sliding":
            layer.keys = _stack_left_padded(layer.keys, other_layer.keys)
            layer.values = _stack_left_padded(layer.values, other_layer.values)
        elif kind == "recurrent":
            for state, other_state in zip(_states(layer), _states(other_layer), strict=True):
                state.holder[state.key] = torch.cat([state.tensor, other_state.tensor])
        _set_width(layer, width)


def keep_rows(cache: Cache, order: list[int], *, trim: int, width: int) -> None:
    """Keep only the rows that `order` lists, in that order.

    Args:
        order: The rows to keep. `order[i]` must be either i or at least `len(order)`, because
            `GrowingLayer.keep` moves the rows in place.
        trim: The number of leading columns to drop, because they are padding in every kept row.
        width: The number of columns that remain.
    """
    kept_rows = torch.tensor(order)
    for layer in cache.layers:
        kind = _kind(layer)
        if kind == "full":
            layer.keep(order, trim)
        elif kind == "sliding":
            layer.reorder_cache(kept_rows)  # transformers' method for selecting rows by index.
            # A sliding layer may already have dropped the columns that `trim` counts, so we count
            # from the right instead. A layer with at most `width` columns keeps them all.
            layer.keys = layer.keys[:, :, -width:]
            layer.values = layer.values[:, :, -width:]
        elif kind == "recurrent":
            layer.reorder_cache(kept_rows)
        _set_width(layer, width)


def bytes_per_token(cache: Cache) -> dict[tuple[torch.device, float], int]:
    """Measure the bytes that one token of one row takes in a prefilled cache.

    Paged layers are not counted, so measure a cache before its layers are replaced by those.

    Returns:
        A dict from (device, limit) to the bytes per token, summed over the layers with that device
        and limit. The limit is the most tokens that a layer holds: infinity for a full layer, and
        the window size for a sliding layer. A recurrent layer has the limit 1, and its whole state
        is treated as one token.
    """
    sizes: dict[tuple[torch.device, float], int] = defaultdict(int)
    for layer in cache.layers:
        kind = _kind(layer)
        if kind == "recurrent":
            for state in _states(layer):
                one_row = state.tensor[0].nbytes
                sizes[state.tensor.device, 1] += one_row
        elif kind in ("full", "sliding"):
            limit = layer.sliding_window if kind == "sliding" else math.inf
            # All rows and tokens take the same space, so we measure the first.
            one_token = layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes
            sizes[layer.keys.device, limit] += one_token
    return sizes


def _kind(layer: CacheLayerMixin) -> str:
    """Return the kind of a layer in a prefilled cache."""
    kind = KIND_OF_CLASS[type(layer).__name__]
    if kind in ("full", "sliding") and not layer.is_initialized:
        # In some models, a block reuses another block's keys and values, so its layer stays unused.
        return "empty"
    return kind


class _RecurrentState(NamedTuple):
    """A state tensor [rows, ...] of a recurrent layer, and where the layer stores it.

    Assigning to `holder[key]` replaces the tensor in the layer. `holder` is either a dict of states
    or the layer's own `__dict__`.
    """

    holder: dict
    key: str | int
    tensor: Tensor


def _states(layer: CacheLayerMixin) -> list[_RecurrentState]:
    """List a recurrent layer's states.

    Depending on the release of transformers, each attribute is one tensor or a dict of tensors.
    """
    states = []
    for name in RECURRENT_STATES:
        attribute = getattr(layer, name)
        if isinstance(attribute, dict):
            states += [_RecurrentState(attribute, key, value) for key, value in attribute.items()]
        else:
            states.append(_RecurrentState(vars(layer), name, attribute))
    # A state that the layer has not filled is None.
    return [state for state in states if state.tensor is not None]


def _set_width(layer: CacheLayerMixin, width: int) -> None:
    """Set a layer's counter of tokens seen to `width`, if the layer has such a counter.

    The model computes the size of its attention masks from this counter.
    """
    if _kind(layer) == "sliding":
        layer.cumulative_length = width
    elif hasattr(layer, "cumulative_length_linear"):  # Some recurrent layers count tokens too.
        layer.cumulative_length_linear.fill_(width)


def _stack_left_padded(*tensors: Tensor) -> Tensor:
    """Concatenate the rows of [rows, heads, tokens, head size] tensors, padded to the widest."""
    width = max(tensor.shape[2] for tensor in tensors)
    # `pad` lists (before, after) for each dimension, starting from the last.
    return torch.cat([pad(tensor, (0, 0, width - tensor.shape[2], 0)) for tensor in tensors])
