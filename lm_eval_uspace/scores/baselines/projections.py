"""Find the query and value projections in a model's attention layers, for the TokUR baseline.

TokUR adds noise to the queries and values, but not to the keys. Most models compute them in
separate linear layers, `q_proj` and `v_proj`. Others compute queries, keys and values in one fused
layer, so a `Projection` names both a layer and some of its outputs. A layout that we do not know is
refused, since noise on the wrong outputs would give a silently wrong score.
"""

from dataclasses import dataclass
from typing import NoReturn

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from lm_eval_uspace.utils.errors import UspaceError

# These two dicts map a model type to the name of its fused layer. They are keyed by model type,
# because other models use the same layer names with different layouts.
STACKED = {"gpt2": "c_attn", "phi3": "qkv_proj", "phi4_multimodal": "qkv_proj"}
"""Fused layers whose outputs are all the queries, then all the keys, then all the values."""
INTERLEAVED = {"gpt_neox": "query_key_value", "bloom": "query_key_value"}
"""Fused layers whose outputs are head 0's query, key and value, then head 1's, and so on."""

GATED_QUERIES = ("qwen3_5", "qwen3_next")
"""Prefixes of the model types whose `q_proj` outputs a query and then a gate for each head.

The gate scales the head's output. It is not part of the query, and gets no noise.
"""


@dataclass(frozen=True, eq=False)
class Projection:
    """The part of a linear layer that computes an attention module's queries or its values."""

    layer: nn.Module
    rows: Tensor
    """The indices of that part's outputs, which are rows of the layer's weight matrix."""

    def top_directions(self, rank: int) -> Tensor:
        """Return the top `rank` left singular vectors of this part's weights, as [outputs, rank].

        TokUR's noise lies along these vectors. The result has a row for every output of the layer,
        and is 0 outside `rows`.
        """
        # `align_module_device` fetches weights that were offloaded to the CPU or to disk.
        with align_module_device(self.layer):
            layer_weight = _weight(self.layer).detach()
            # Accelerators other than CUDA may lack `eigh`, so their weights go to the CPU.
            device = layer_weight.device if layer_weight.is_cuda else "cpu"
            weight = layer_weight[self.rows].to(device, torch.float32)

        # Decomposing the smaller of W Wᵀ and Wᵀ W is many times faster than an SVD of the weight W.
        # The eigenvectors of W Wᵀ are the left singular vectors. Those of Wᵀ W are the right ones,
        # and multiplying them by W gives the left ones, which must then be normalised.
        # `eigh` puts the largest eigenvalues last.
        n_outputs, n_inputs = weight.shape
        if n_outputs <= n_inputs:
            vectors = torch.linalg.eigh(weight @ weight.T).eigenvectors[:, -rank:]
        else:
            right_vectors = torch.linalg.eigh(weight.T @ weight).eigenvectors[:, -rank:]
            vectors = weight @ right_vectors
        largest_first = vectors.flip(1).cpu()
        vectors = nn.functional.normalize(largest_first, dim=0)

        # An eigenvector's sign is arbitrary and differs between devices, which would change the
        # scores. So each vector gets the sign that makes its entry of largest magnitude positive.
        largest_indices = vectors.abs().argmax(dim=0, keepdim=True)  # [1, vectors]
        largest_entries = vectors.gather(0, largest_indices)
        vectors *= largest_entries.sign()

        directions = torch.zeros(len(layer_weight), rank)
        n_vectors = vectors.shape[1]  # A tiny layer can have fewer than `rank`.
        directions[self.rows, :n_vectors] = vectors
        return directions


def find_projections(blocks: nn.ModuleList, config: PretrainedConfig) -> list[Projection]:
    """Return the query projection and then the value projection of each attention layer.

    An attention layer that computes no values of its own gives only a query projection. Recurrent
    and linear-attention layers have neither projection, and are skipped.

    Raises:
        UspaceError: If the layout is unknown, or the weights are quantised or have adapters.
    """
    # For a model that also takes images or sound, this is the config of its language model.
    config = config.get_text_config()
    projections = []
    for module in blocks.modules():
        projections += _projections_in(module, config)
    if not projections:
        _refuse(config, "it has no query and value projections of a known layout")
    return projections


def _projections_in(module: nn.Module, config: PretrainedConfig) -> list[Projection]:
    """Return the projections among a module's direct children, or [] if it is not attention."""
    model_type = config.model_type
    fused_layer_names = STACKED | INTERLEAVED
    # The layer that computes the queries. If it is fused, it computes the keys and values too.
    query_layer_name = fused_layer_names.get(model_type, "q_proj")
    layer = dict(module.named_children()).get(query_layer_name)
    if layer is None:
        return []
    rows = _all_rows(layer, config)
    n_heads = config.num_attention_heads

    if model_type in INTERLEAVED:
        query_rows, _key_rows, value_rows = rows.view(n_heads, 3, -1).unbind(dim=1)
        return [Projection(layer, query_rows.flatten()), Projection(layer, value_rows.flatten())]

    head_size = getattr(module, "head_dim", None)
    if not head_size:  # Assume that the heads divide the hidden state equally.
        n_inputs = _weight(layer).shape[1]
        head_size = n_inputs // n_heads
    n_queries = n_heads * head_size

    if model_type in STACKED:
        # After the queries, half of the rows are keys and half are values. We cannot simply split
        # the rows in three, since grouped-query attention has fewer keys and values than queries.
        n_values = (len(rows) - n_queries) // 2
        return [Projection(layer, rows[:n_queries]), Projection(layer, rows[-n_values:])]

    # The layer is a separate `q_proj`. If it also outputs gates, it has twice as many rows as
    # queries, and we keep only the queries' rows.
    if model_type.startswith(GATED_QUERIES) and len(rows) == 2 * n_queries:
        query_rows, _gate_rows = rows.view(n_heads, 2, head_size).unbind(dim=1)
        rows = query_rows.flatten()
    if len(rows) != n_queries:
        _refuse(config, "the output size of its q_proj is not heads times head size")
    return [Projection(layer, rows), *_value_projections(module, config)]


def _value_projections(attention: nn.Module, config: PretrainedConfig) -> list[Projection]:
    """Return a list with the attention's `v_proj`, or an empty one if it computes no values."""
    layer = getattr(attention, "v_proj", None)
    if layer is not None:
        return [Projection(layer, _all_rows(layer, config))]
    # Some of Gemma's layers have no values of their own. Such a layer either uses its keys as
    # values and sets `v_proj` to None, or reuses the values of an earlier layer.
    uses_keys_as_values = hasattr(attention, "v_proj") and attention.v_proj is None
    reuses_earlier_values = getattr(attention, "is_kv_shared_layer", False)
    if not uses_keys_as_values and not reuses_earlier_values:
        _refuse(config, "its attention has no v_proj")
    return []


def _all_rows(layer: nn.Module, config: PretrainedConfig) -> Tensor:
    """Return the indices of all outputs of a layer. Raise if it is quantised or an adapter."""
    # The type must match exactly, since quantised layers are often subclasses of `nn.Linear`.
    if type(layer) not in (nn.Linear, Conv1D) or not _weight(layer).is_floating_point():
        raise UspaceError(
            f"TokUR needs plain weights, but this {config.model_type} model's attention holds a "
            f"{type(layer).__name__}, as quantised models and adapters do. Drop tokur from --add."
        )
    return torch.arange(len(_weight(layer)))


def _weight(layer: nn.Module) -> Tensor:
    """Return a layer's weight matrix as [outputs, inputs]. GPT-2's `Conv1D` has it transposed."""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def _refuse(config: PretrainedConfig, reason: str) -> NoReturn:
    """Raise the `UspaceError` which says that TokUR does not support this model."""
    raise UspaceError(
        f"TokUR cannot perturb a {config.model_type} model: {reason}. Drop tokur from --add."
    )
