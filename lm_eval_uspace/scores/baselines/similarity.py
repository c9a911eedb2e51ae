"""How alike two texts are, from 0 to 1, by a cross-encoder or by sentence embeddings."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.utils import ModelOutput

from lm_eval_uspace.model.text_model import TextCheckpoint, TextModel

POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


class Similarity:
    def __init__(self, checkpoint: TextCheckpoint) -> None:
        self.pooling: str | None = None
        if any("SequenceClassification" in name for name in checkpoint.config.architectures or ()):
            if checkpoint.config.num_labels != 1:
                raise checkpoint.error("gives several labels, not one similarity")
            self.model = TextModel(checkpoint, AutoModelForSequenceClassification)
        else:
            self.pooling = _pooling(checkpoint)
            own = checkpoint.json("sentence_bert_config.json") or {}
            self.lower = bool(own.get("do_lower_case"))
            self.model = TextModel(checkpoint, AutoModel, own.get("max_seq_length"))

    def __call__(self, texts: Sequence[str]) -> tuple[NDArray[np.float64], int]:
        """The symmetric matrix, and how many inputs were cut. Equal texts have similarity 1."""
        distinct = list(dict.fromkeys(texts))
        matrix, upper = np.eye(len(distinct)), np.triu_indices(len(distinct), 1)
        values, cut = self._of_pairs(distinct, *upper)
        matrix[upper] = matrix[upper[::-1]] = values
        places = [distinct.index(text) for text in texts]
        return matrix[np.ix_(places, places)], cut

    def to_each(self, text: str, others: Sequence[str]) -> tuple[NDArray[np.float64], int]:
        """As the first row of that matrix, without its first entry."""
        distinct = list(dict.fromkeys([text, *others]))
        second = np.arange(1, len(distinct))
        values, cut = self._of_pairs(distinct, 0 * second, second)
        return np.append(1.0, values)[[distinct.index(other) for other in others]], cut

    def _of_pairs(self, texts: list[str], first: NDArray, second: NDArray) -> tuple[NDArray, int]:
        if not len(first):
            return np.zeros(0), 0
        if self.pooling:
            lowered = [text.lower() if self.lower else text for text in texts]
            vectors, cut = self.model.read(lowered, self._pool)
            vectors = torch.nn.functional.normalize(vectors, dim=-1)
            values = (vectors @ vectors.T)[first, second]
        else:
            pairs = [(texts[a], texts[b]) for a, b in zip(first, second, strict=True)]
            logits, cut = self.model.read(pairs, lambda output, _mask: output.logits[:, 0])
            values = logits.sigmoid()
        return values.clamp(0, 1).numpy(), sum(cut)

    def _pool(self, output: ModelOutput, mask: Tensor) -> Tensor:
        states = output.last_hidden_state.float()
        if self.pooling == "cls":
            return states[:, 0]
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def _pooling(checkpoint: TextCheckpoint) -> str:
    """From sentence-transformers' own files. A step that we would miss is an error."""
    steps = {
        step["type"].rpartition(".")[2]: step for step in checkpoint.json("modules.json") or ()
    }
    if "Pooling" not in steps:
        raise checkpoint.error("is neither a cross-encoder nor a sentence-transformers model")
    if others := steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise checkpoint.error(f"has a {min(others)} module, which is not supported")
    if (checkpoint.json("config_sentence_transformers.json") or {}).get("default_prompt_name"):
        raise checkpoint.error("puts a prompt before each text, which is not supported")
    config = checkpoint.json(f"{steps['Pooling']['path']}/config.json") or {}
    modes = [
        str(value) if key == "pooling_mode" else key.removeprefix("pooling_mode_")
        for key, value in config.items()
        if key.startswith("pooling_mode") and value
    ]
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise checkpoint.error(
            f"pools by {modes}, where only the mean or the first token is supported"
        )
    return POOLINGS[modes[0]]
