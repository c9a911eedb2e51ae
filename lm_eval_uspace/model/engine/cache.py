"""One cache that rows can join and leave. Its layers are padded on the left, unless paged."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import Cache, CacheLayerMixin, DynamicLayer

# Free columns after the last token, so that the buffers are copied once in this many steps.
HEADROOM = 128
RECURRENT_STATES = ("conv_states", "recurrent_states")
KINDS = {
    "DynamicLayer": "full",
    "GrowingLayer": "full",
    "PagedLayer": "paged",
    "DynamicSlidingWindowLayer": "sliding",
    "LinearAttentionLayer": "recurrent",
    "DummyLayer": "empty",
}
Layer = TypeVar("Layer", bound=DynamicLayer)


class GrowingLayer(DynamicLayer):
    """Keys and values as views of larger buffers, so that a step does not copy the cache."""

    keys: Tensor
    values: Tensor

    def __init__(self, source: DynamicLayer, room: int) -> None:
        super().__init__()
        self.__dict__.update(source.__dict__)
        self.rows, self.start, self.end = len(self.keys), 0, self.keys.shape[2]
        self._allocate(room, self.end)

    def update(
        self, keys: Tensor, values: Tensor, *_args: object, **_kwargs: object
    ) -> tuple[Tensor, Tensor]:
        if self.end + keys.shape[2] > self.buffers[0].shape[2]:
            self._allocate(self.rows, self.end - self.start, keys.shape[2])
        written, self.end = self.end, self.end + keys.shape[2]
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[: self.rows, :, written : self.end] = new
        self._view()
        return self.keys, self.values

    def join(self, other: DynamicLayer, room: int) -> None:
        count, _, length, _ = other.keys.shape
        width = self.end - self.start
        if self.rows + count > len(self.buffers[0]) or length > width:
            self._allocate(max(room, self.rows + count), max(width, length))
        new = slice(self.rows, self.rows + count)
        for buffer, tensor in zip(self.buffers, (other.keys, other.values), strict=True):
            # A mask does not hide a NaN that an earlier row left behind.
            buffer[new, :, self.start : self.end - length] = 0
            buffer[new, :, self.end - length : self.end] = tensor
        self.rows += count
        self._view()

    def keep(self, order: list[int], trim: int) -> None:
        """`order` may only move rows from beyond its own length, so nothing is overwritten."""
        self.start += trim
        for target, source in enumerate(order):
            if source != target:
                for tensor in (self.keys, self.values):
                    tensor[target, :, trim:] = tensor[source, :, trim:]
        self.rows = len(order)
        self._view()

    def _allocate(self, room: int, width: int, coming: int = 0) -> None:
        self.buffers = []
        for old in (self.keys, self.values):
            _, heads, length, size = old.shape
            buffer = old.new_empty(max(room, self.rows), heads, width + coming + HEADROOM, size)
            buffer[: self.rows, :, : width - length] = 0
            buffer[: self.rows, :, width - length : width] = old
            self.buffers.append(buffer)
        self.start, self.end = 0, width
        self._view()

    def _view(self) -> None:
        self.keys, self.values = (b[: self.rows, :, self.start : self.end] for b in self.buffers)


def can_join(cache: Cache) -> bool:
    return all(type(layer).__name__ in KINDS for layer in cache.layers)


def full_layers(cache: Cache) -> list[DynamicLayer]:
    """Those that keep every token."""
    return [layer for layer in cache.layers if _kind(layer) == "full"]


def adopt(cache: Cache, own_layer: Callable[[DynamicLayer], Layer]) -> list[Layer]:
    """Make a prefilled cache the batch's own, by replacing its full layers. Returns the new."""
    made = []
    for index, layer in enumerate(cache.layers):
        if _kind(layer) == "full":
            made.append(own_layer(layer))
            cache.layers[index] = made[-1]
    return made


def is_all_full(cache: Cache) -> bool:
    """Whether each layer keeps every token apart, so that a row's tail can be taken off again."""
    return all(KINDS[type(layer).__name__] in ("full", "empty") for layer in cache.layers)


def pad_on_the_left(cache: Cache, lengths: list[int]) -> None:
    """Of a cache that was filled with rows padded on the right."""
    places = torch.arange(max(lengths)) - (max(lengths) - torch.tensor(lengths))[:, None]
    for layer in cache.layers:
        if _kind(layer) == "full":
            index = places.clamp(min=0)[:, None, :, None].to(layer.keys.device)
            layer.keys = layer.keys.take_along_dim(index, 2)
            layer.values = layer.values.take_along_dim(index, 2)


def join(cache: Cache, other: Cache, *, width: int, room: int) -> None:
    """Add the rows of `other`. Afterwards every row is padded to `width`."""
    for layer, new in zip(cache.layers, other.layers, strict=True):
        kind = _kind(layer)
        if kind == "full":
            layer.join(new, room)
        elif kind == "sliding":
            layer.keys = _stack_left_padded(layer.keys, new.keys)
            layer.values = _stack_left_padded(layer.values, new.values)
        elif kind == "recurrent":
            for (owner, key, state), (_, _, more) in zip(_states(layer), _states(new), strict=True):
                owner[key] = torch.cat([state, more])
        _set_width(layer, width)


def keep(cache: Cache, order: list[int], *, trim: int, width: int) -> None:
    """Keep the rows in `order`, and drop `trim` columns that are padding in all of them."""
    index = torch.tensor(order)
    for layer in cache.layers:
        kind = _kind(layer)
        if kind == "full":
            layer.keep(order, trim)
        elif kind not in ("empty", "paged"):
            layer.reorder_cache(index)
        if kind == "sliding":
            layer.keys, layer.values = layer.keys[:, :, -width:], layer.values[:, :, -width:]
        _set_width(layer, width)


def token_bytes(cache: Cache) -> dict[tuple[torch.device, float], int]:
    """Of a prefilled cache: a row's bytes for each token, by device and the most tokens held."""
    sizes: dict[tuple[torch.device, float], int] = defaultdict(int)
    for layer in cache.layers:
        kind = _kind(layer)
        if kind == "recurrent":
            for _, _, state in _states(layer):
                sizes[state.device, 1] += state[0].nbytes
        elif kind != "empty":
            most = layer.sliding_window if kind == "sliding" else float("inf")
            sizes[layer.keys.device, most] += (
                layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes
            )
    return sizes


def _kind(layer: CacheLayerMixin) -> str:
    kind = KINDS[type(layer).__name__]
    # A layer that reads another layer's keys never fills its own.
    return "empty" if kind in ("full", "sliding") and not layer.is_initialized else kind


def _states(layer: CacheLayerMixin) -> list[tuple[dict[str, Tensor], str, Tensor]]:
    """Each state tensor and where to put it back. transformers has held one, or a dict of them."""
    found = []
    for name in RECURRENT_STATES:
        held = getattr(layer, name)
        owner, keys = (held, list(held)) if isinstance(held, dict) else (vars(layer), [name])
        found += [(owner, key, owner[key]) for key in keys if owner[key] is not None]
    return found


def _set_width(layer: CacheLayerMixin, width: int) -> None:
    if _kind(layer) == "sliding":
        layer.cumulative_length = width
    elif hasattr(layer, "cumulative_length_linear"):
        layer.cumulative_length_linear.fill_(width)


def _stack_left_padded(*tensors: Tensor) -> Tensor:
    length = max(tensor.shape[2] for tensor in tensors)
    return torch.cat([pad(tensor, (0, 0, length - tensor.shape[2], 0)) for tensor in tensors])
