"""A model that rates how alike two texts are, from 0 to 1.

The baselines SentenceSAR and CoCoA use it to compare sampled answers to the same question.

Two types of checkpoint are supported. A *cross-encoder* reads both texts together and gives one
logit, whose sigmoid is the similarity. An *embedding model* in the sentence-transformers format
turns each text into a vector, and the similarity is the vectors' cosine, or 0 if that is negative.
Both run through transformers, so the sentence-transformers library is not needed.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoModel, AutoModelForSequenceClassification
from transformers.utils import ModelOutput

from lm_eval_uspace.model.text_model import HelperCheckpoint, HelperModel

POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
"""Maps a config file's name for a pooling method to our name for it.

Pooling makes one vector from the token states: "mean" averages them, and "cls" takes the first.
"""
SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}
"""The steps of a sentence-transformers pipeline that `Similarity` reproduces.

"Normalize" needs no code of its own, since a cosine does not depend on the vectors' lengths.
"""


class Similarity:
    """A loaded similarity model. Creating it raises `UspaceError` for an unsupported checkpoint.

    An *input* of the model is a pair of texts for a cross-encoder, and one text for an embedding
    model. An input that is too long is cut short, and the methods return how many inputs were cut.
    """

    def __init__(self, checkpoint: HelperCheckpoint) -> None:
        architectures = checkpoint.config.architectures or []
        self.is_cross_encoder = any("SequenceClassification" in name for name in architectures)
        if self.is_cross_encoder:
            if checkpoint.config.num_labels != 1:
                raise checkpoint.error("gives several labels, not one similarity")
            self.model = HelperModel(checkpoint, AutoModelForSequenceClassification)
        else:
            self.pooling = _read_pooling(checkpoint)
            # `checkpoint.json` parses a JSON file of the model, or returns None if it is missing.
            config = checkpoint.json("sentence_bert_config.json") or {}
            self.lowercases = bool(config.get("do_lower_case"))
            max_tokens = config.get("max_seq_length")  # None means the model's usual limit.
            self.model = HelperModel(checkpoint, AutoModel, max_tokens)

    def __call__(self, texts: Sequence[str]) -> tuple[NDArray[np.float64], int]:
        """Return the symmetric matrix of all similarities, and how many inputs were cut short.

        Equal texts have similarity 1. Each pair of different texts is rated once, with the earlier
        text first, although a cross-encoder may rate the other order differently.
        """
        distinct = list(dict.fromkeys(texts))
        rows, columns = np.triu_indices(len(distinct), k=1)  # The pairs above the diagonal.
        similarities, n_cut = self._rate_pairs(distinct, rows, columns)
        matrix = np.eye(len(distinct))
        matrix[rows, columns] = similarities
        matrix[columns, rows] = similarities

        # Expand the matrix from [distinct, distinct] to [texts, texts], by repeating rows and
        # columns for the repeated texts.
        indices = [distinct.index(text) for text in texts]
        return matrix[np.ix_(indices, indices)], n_cut

    def similarities_to(self, text: str, others: Sequence[str]) -> tuple[NDArray[np.float64], int]:
        """Return the similarity of `text` to each of `others`, and the number of inputs cut."""
        distinct = list(dict.fromkeys([text, *others]))
        # Pair `text`, which has index 0, with every different text.
        second = np.arange(1, len(distinct))
        first = np.zeros_like(second)
        similarities, n_cut = self._rate_pairs(distinct, first, second)

        # Put the similarity of `text` to itself, which is 1, at index 0.
        similarity_to_distinct = np.append(1.0, similarities)
        indices = [distinct.index(other) for other in others]
        return similarity_to_distinct[indices], n_cut

    def _rate_pairs(self, texts: list[str], first: NDArray, second: NDArray) -> tuple[NDArray, int]:
        """Return the similarity of each pair of texts, and how many inputs were cut short.

        Pair i consists of `texts[first[i]]` and `texts[second[i]]`.
        """
        if len(first) == 0:
            return np.zeros(0), 0
        # `self.model.read(inputs, extract)` runs the model in batches, and concatenates the results
        # of `extract(output, attention_mask)`. It also returns, for each input, whether it was cut.
        if self.is_cross_encoder:
            pairs = [(texts[i], texts[j]) for i, j in zip(first, second, strict=True)]
            logits, was_cut = self.model.read(pairs, _only_logit)
            similarities = logits.sigmoid()
        else:
            if self.lowercases:
                texts = [text.lower() for text in texts]
            vectors, was_cut = self.model.read(texts, self._pool)
            unit_vectors = torch.nn.functional.normalize(vectors, dim=-1)
            cosines = unit_vectors @ unit_vectors.T
            similarities = cosines[first, second]
        # A cosine can be negative, or exceed 1 by a rounding error.
        return similarities.clamp(0, 1).numpy(), sum(was_cut)

    def _pool(self, output: ModelOutput, mask: Tensor) -> Tensor:
        """Pool the states [texts, tokens, width] to [texts, width]. `mask` is 0 for padding."""
        states = output.last_hidden_state.float()
        if self.pooling == "cls":
            return states[:, 0]
        state_sums = (states * mask[..., None]).sum(dim=1)  # [texts, width]
        n_tokens = mask.sum(dim=1, keepdim=True)  # [texts, 1]
        return state_sums / n_tokens


def _only_logit(output: ModelOutput, _mask: Tensor) -> Tensor:
    """Return a cross-encoder's single logit for each pair, as [pairs] instead of [pairs, 1]."""
    return output.logits[:, 0]


def _read_pooling(checkpoint: HelperCheckpoint) -> str:
    """Return how an embedding model pools, "mean" or "cls", from its sentence-transformers files.

    This raises an error if the model's pipeline has a step that `Similarity` does not implement,
    since skipping the step would silently give wrong similarities.
    """
    modules = {}
    for module in checkpoint.json("modules.json") or []:
        # A type is a dotted class name, such as "sentence_transformers.models.Pooling".
        class_name = module["type"].rpartition(".")[2]
        modules[class_name] = module
    if "Pooling" not in modules:
        raise checkpoint.error("is neither a cross-encoder nor a sentence-transformers model")
    unsupported = sorted(modules.keys() - SUPPORTED_MODULES)
    if unsupported:
        raise checkpoint.error(f"has a {unsupported[0]} module, which is not supported")

    pipeline_config = checkpoint.json("config_sentence_transformers.json") or {}
    if pipeline_config.get("default_prompt_name"):
        raise checkpoint.error("puts a prompt before each text, which is not supported")

    pooling_folder = modules["Pooling"]["path"]
    # The file has either {"pooling_mode": "mean"} or flags like {"pooling_mode_mean_tokens": true}.
    pooling_config = checkpoint.json(f"{pooling_folder}/config.json") or {}
    modes = []
    for key, value in pooling_config.items():
        if key == "pooling_mode" and value:
            modes.append(str(value))
        elif key.startswith("pooling_mode") and value:
            modes.append(key.removeprefix("pooling_mode_"))
    if len(modes) != 1 or modes[0] not in POOLINGS:
        raise checkpoint.error(
            f"pools by {modes}, where only the mean or the first token is supported"
        )
    return POOLINGS[modes[0]]
