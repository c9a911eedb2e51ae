"""Where a model computes its queries and values. A layout that we do not know is refused."""

from dataclasses import dataclass
from typing import NoReturn

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers import PretrainedConfig
from transformers.pytorch_utils import Conv1D

from lm_eval_uspace.utils.errors import UspaceError

# The same name hides other layouts in other models, so these go by the model's type.
STACKED = {"gpt2": "c_attn", "phi3": "qkv_proj", "phi4_multimodal": "qkv_proj"}
INTERLEAVED = {"gpt_neox": "query_key_value", "bloom": "query_key_value"}
GATED_QUERIES = ("qwen3_5", "qwen3_next")


@dataclass(frozen=True, eq=False)
class Projection:
    layer: nn.Module
    rows: Tensor
    """Which of the layer's outputs are the queries, or the values."""

    def top_directions(self, rank: int) -> Tensor:
        """[outputs, rank] W's first left singular vectors, and 0 in the layer's other outputs."""
        with align_module_device(self.layer):
            whole = _weight(self.layer).detach()
            weight = whole[self.rows].to(whole.device if whole.is_cuda else "cpu", torch.float32)
        # From the smaller Gram matrix, which is many times faster than an SVD.
        if len(weight) <= weight.shape[1]:
            vectors = torch.linalg.eigh(weight @ weight.T)[1][:, -rank:]
        else:
            vectors = weight @ torch.linalg.eigh(weight.T @ weight)[1][:, -rank:]
        vectors = nn.functional.normalize(vectors.flip(1).cpu(), dim=0)
        # Libraries differ in the signs, and the same noise must mean the same on every device.
        vectors *= vectors.gather(0, vectors.abs().argmax(0, keepdim=True)).sign()
        directions = torch.zeros(len(whole), rank)
        directions[self.rows, : vectors.shape[1]] = vectors
        return directions


def find_projections(blocks: nn.ModuleList, config: PretrainedConfig) -> list[Projection]:
    """Each attention layer's query, then its value. Recurrent and linear layers have neither."""
    config = config.get_text_config()
    found = [one for module in blocks.modules() for one in _own_projections(module, config)]
    if not found:
        _refuse(config, "it has no query and value projections of a known layout")
    return found


def _own_projections(module: nn.Module, config: PretrainedConfig) -> list[Projection]:
    children, kind = dict(module.named_children()), config.model_type
    name = STACKED.get(kind) or INTERLEAVED.get(kind) or "q_proj"
    if name not in children:
        return []
    layer, rows = children[name], _outputs(children[name], config)
    heads = config.num_attention_heads
    if kind in INTERLEAVED:
        parts = rows.view(heads, 3, -1)
        return [Projection(layer, parts[:, part].flatten()) for part in (0, 2)]
    size = getattr(module, "head_dim", None) or _weight(layer).shape[1] // heads
    if kind in STACKED:
        values = (len(rows) - heads * size) // 2
        return [Projection(layer, rows[: heads * size]), Projection(layer, rows[-values:])]
    if kind.startswith(GATED_QUERIES) and len(rows) == 2 * heads * size:
        rows = rows.view(heads, 2, size)[:, 0].flatten()
    if len(rows) != heads * size:
        _refuse(config, "its q_proj gives more than the heads' queries")
    return [Projection(layer, rows), *_values(module, config)]


def _values(module: nn.Module, config: PretrainedConfig) -> list[Projection]:
    if (layer := getattr(module, "v_proj", None)) is not None:
        return [Projection(layer, _outputs(layer, config))]
    # Gemma's layers can take their keys as values, or the values of an earlier layer.
    if not hasattr(module, "v_proj") and not getattr(module, "is_kv_shared_layer", False):
        _refuse(config, "its attention has no v_proj")
    return []


def _outputs(layer: nn.Module, config: PretrainedConfig) -> Tensor:
    if type(layer) not in (nn.Linear, Conv1D) or not _weight(layer).is_floating_point():
        raise UspaceError(
            f"TokUR needs plain weights, but this {config.model_type} model's attention holds a "
            f"{type(layer).__name__}, as quantised models and adapters do. Drop tokur from --add."
        )
    return torch.arange(len(_weight(layer)))


def _weight(layer: nn.Module) -> Tensor:
    """[outputs, inputs]"""
    weight = layer.get_parameter("weight")
    return weight.T if isinstance(layer, Conv1D) else weight


def _refuse(config: PretrainedConfig, reason: str) -> NoReturn:
    raise UspaceError(
        f"TokUR cannot perturb a {config.model_type} model: {reason}. Drop tokur from --add."
    )
