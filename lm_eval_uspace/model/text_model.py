"""Load and run the small helper models that compare texts, as opposed to the model under test.

The judge and some baselines use them: a natural language inference (NLI) model to tell whether
one text entails another, or a similarity model. `HelperCheckpoint` names such a model,
`HelperModel` runs it in batches, and `EntailmentModel` reads an NLI model's output.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PretrainedConfig,
)

from lm_eval_uspace.model.chat import Tokenizer
from lm_eval_uspace.model.checkpoint import Checkpoint
from lm_eval_uspace.model.kernels import dequantise_on_loading, no_cudnn_attention, no_hub_kernels
from lm_eval_uspace.model.loading_progress import our_progress_bars
from lm_eval_uspace.model.weight_check import require_all_weights
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import file_digest

# The most tokens in a batch, padding included, on a CPU and on any other device.
BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 8192
LONGEST_INPUT = 2**20
"""An arbitrary upper limit on the number of tokens in an input.

A tokenizer without a limit reports a `model_max_length` of 1e30, which overflows a 64-bit integer.
"""
SHA256_HEX_DIGITS = 64


@dataclass(frozen=True)
class HelperCheckpoint:
    """The choice of a helper model, and of how to run it. Only `load_model` loads its weights."""

    name: str
    """A folder, a name on the hub, or `name@revision`."""
    option: str
    """The command-line option that chose the model, such as "--judge", for error messages."""
    dtype: str
    """The name of the torch dtype in which `HelperModel` runs the model, such as "float32"."""
    device: str

    @cached_property
    def files(self) -> Checkpoint:
        """The model's files."""
        folder = Path(self.name).expanduser()
        if folder.is_dir():
            return Checkpoint(str(folder))
        repository, _, revision = self.name.partition("@")
        return Checkpoint(repository, {"revision": revision} if revision else {})

    @cached_property
    def config(self) -> PretrainedConfig:
        """The model's config."""
        return self.fetch(AutoConfig)

    @cached_property
    def identity(self) -> dict[str, str]:
        """The model's name, version and dtype, which are stored with its results.

        A folder's version is a hash of its weights and config, so the version stays the same if the
        folder is moved. A hub model's version is its commit, or "" if the commit is unknown. If its
        cached files were overwritten, the commit no longer describes them, and a hash is used.
        """
        _ = self.config  # Load the config first, so that an unknown model gives a clear error.
        if self.files.is_local:
            name = Path(self.files.name).resolve().name
            version = self.files.sha256()
        elif self._is_altered_in_cache():
            name = self.files.name
            version = self.files.sha256()
        else:
            name = self.files.name
            version = self.files.commit() or ""
        # Twelve digits of a hash are enough to tell versions apart.
        return {"model": name, "version": version[:12], "dtype": self.dtype}

    def _is_altered_in_cache(self) -> bool:
        """Return whether one of the model's large files in the hub's cache has been overwritten."""
        for link in self.files.local_files():
            # Each file in the cache is a symlink. The target of a large file, such as the weights,
            # is named after its SHA-256 hash. Small files are named otherwise, and are not checked.
            target = link.resolve()
            if len(target.name) == SHA256_HEX_DIGITS and file_digest(target) != target.name:
                return True
        return False

    def fetch(self, auto_class: Any, **options: Any) -> Any:
        """Load the config or the tokenizer with a transformers class, such as `AutoConfig`."""
        try:
            return auto_class.from_pretrained(
                self.files.name, trust_remote_code=False, **self.files.hub_args, **options
            )
        except Exception as error:  # The hub and the tokenizers library each have their own errors.
            raise self.error(f"cannot be loaded ({error})") from error

    def load_model(self, auto_class: Any, dtype: torch.dtype | str) -> Any:
        """Load the model onto the device with a transformers class, such as `AutoModel`.

        `dtype` is a torch dtype, or "auto" for the one in which the model was saved. `HelperModel`
        passes the dtype that `self.dtype` names, while a judge that is a chat model passes "auto".

        transformers is not allowed to download compiled kernels from the hub. Quantised weights
        that would need such a kernel are dequantised instead. A missing weight is an error.
        """
        # `dequantise_on_loading` may edit the config, so we do not use the cached `self.config`.
        config = self.fetch(AutoConfig)
        dequantise_on_loading(config)
        try:
            with (
                no_hub_kernels(self.name, self._remedy),
                our_progress_bars(),
                require_all_weights(self.name, self._remedy),
            ):
                model = auto_class.from_pretrained(
                    self.files.name,
                    config=config,
                    dtype=dtype,
                    trust_remote_code=False,
                    use_kernels=False,
                    **self.files.hub_args,
                )
            return model.to(self.device).eval()
        except UspaceError:  # It already has a clear message.
            raise
        except Exception as error:  # The hub, safetensors and torch each have their own errors.
            raise self.error(f"cannot be loaded ({error})") from error

    def download(self) -> None:
        """Download the weights and the tokenizer, without loading the weights."""
        self.files.sha256()  # Hashing the weights downloads them.
        self.fetch(AutoTokenizer)

    def json(self, name: str) -> Any:
        """Return the contents of one of the model's JSON files, or None if it has no such file."""
        try:
            path = self.files.file(name)
            return json.loads(path.read_bytes()) if path else None
        except (OSError, ValueError) as error:
            raise self.error(f"has an unreadable {name} ({error})") from error

    def error(self, problem: str) -> UspaceError:
        """Return an error about this model. `problem` is a phrase like "has no padding token"."""
        return UspaceError(f"{self.name} {problem}. {self._remedy}")

    @property
    def _remedy(self) -> str:
        return f"Choose another model with {self.option}."


class HelperModel:
    """A loaded helper model that reads texts, or pairs of texts, in batches.

    Args:
        checkpoint: The model to load.
        auto_class: The transformers class to load it with.
        max_tokens: The length to which inputs are cut. The default is the model's own limit.
    """

    def __init__(
        self, checkpoint: HelperCheckpoint, auto_class: Any, max_tokens: int | None = None
    ) -> None:
        self.tokenizer = checkpoint.fetch(
            AutoTokenizer,
            split_special_tokens=True,  # Text that spells out a special token must not act as one.
            truncation_side="left",  # Keep the end of a long text, which holds the answer.
            padding_side="right",
        )
        self.model = checkpoint.load_model(auto_class, dtype=getattr(torch, checkpoint.dtype))
        if self.tokenizer.pad_token is None:
            raise checkpoint.error("has no padding token")
        self.max_tokens = max_tokens or _token_limit(self.tokenizer, self.model.config)

    @torch.inference_mode()
    @no_cudnn_attention()  # cuDNN's attention kernel is slow when the input length keeps changing.
    def read(
        self, inputs: Sequence[Any], extract: Callable[[Any, Tensor], Tensor]
    ) -> tuple[Tensor, list[bool]]:
        """Run the model on each input. Inputs of similar length share a batch, to save padding.

        Args:
            inputs: Texts, or pairs of texts.
            extract: A function from a batch's output and attention mask to a row for each input.

        Returns:
            Those rows in the order of `inputs`, and for each input whether it was cut.
        """
        # These are the lengths before cutting. `verbose=False` hides the warning about long inputs.
        lengths = [len(ids) for ids in self.tokenizer(list(inputs), verbose=False)["input_ids"]]
        longest_first = sorted(range(len(inputs)), key=lambda index: -lengths[index])
        is_on_cpu = self.model.device.type == "cpu"
        batch_tokens = BATCH_TOKENS if is_on_cpu else ACCELERATOR_BATCH_TOKENS
        batch_results = []
        start = 0
        while start < len(inputs):
            # A batch is padded to its first input, which is its longest.
            padded_length = min(lengths[longest_first[start]], self.max_tokens)
            end = start + max(1, batch_tokens // padded_length)
            batch = self._encode([inputs[index] for index in longest_first[start:end]])
            output = self.model(**batch)
            batch_results.append(extract(output, batch["attention_mask"]).float().cpu())
            start = end
        original_order = torch.tensor(longest_first).argsort()  # This inverts the sorting.
        rows = torch.cat(batch_results)[original_order]
        if not rows.isfinite().all():
            raise FloatingPointError("A helper model's output is not finite. Use float32.")
        return rows, [length > self.max_tokens for length in lengths]

    def _encode(self, inputs: list[Any]) -> Any:
        return self.tokenizer(
            inputs, padding=True, truncation=True, max_length=self.max_tokens, return_tensors="pt"
        ).to(self.model.device)


class EntailmentModel:
    """An NLI model, which tells whether a premise entails a hypothesis."""

    def __init__(self, checkpoint: HelperCheckpoint) -> None:
        class_names = checkpoint.config.id2label  # Such as {0: "entailment", 1: "neutral"}.
        entailment_classes = _classes_starting_with("entail", class_names)
        # A model with only one output class would predict entailment for every pair.
        if len(entailment_classes) != 1 or len(class_names) < 2:
            names = ", ".join(class_names.values())
            raise checkpoint.error(
                f"is no NLI model that names its entailment label: it has {names}"
            )
        self._entailment_class = entailment_classes[0]
        self._contradiction_classes = _classes_starting_with("contra", class_names)
        self.model = HelperModel(checkpoint, AutoModelForSequenceClassification)

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[bool], list[bool]]:
        """Return whether each (premise, hypothesis) is an entailment, and whether each was cut."""
        if not pairs:
            return [], []
        logits, was_cut = self.model.read(pairs, _logits_of)
        return (logits.argmax(-1) == self._entailment_class).tolist(), was_cut

    def probabilities(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Return the probabilities of entailment and of contradiction for each pair.

        If the model has no contradiction class, the second value is 1 minus the first. `pairs` must
        not be empty.
        """
        logits, _ = self.model.read(pairs, _logits_of)
        probabilities = logits.softmax(-1)
        entailed = probabilities[:, self._entailment_class]
        if self._contradiction_classes:
            contradicted = probabilities[:, self._contradiction_classes].sum(-1)
        else:
            contradicted = 1 - entailed
        return list(zip(entailed.tolist(), contradicted.tolist(), strict=True))


def _logits_of(output: Any, _attention_mask: Tensor) -> Tensor:
    return output.logits


def _classes_starting_with(prefix: str, class_names: dict[int, str]) -> list[int]:
    """Return the matching classes' indices. Spellings vary, as in "entails" and "ENTAILMENT"."""
    return [int(index) for index, name in class_names.items() if name.lower().startswith(prefix)]


def _token_limit(tokenizer: Tokenizer, config: PretrainedConfig) -> int:
    """Return the most tokens that the model can read, according to its tokenizer and its config."""
    tokenizer_limit = tokenizer.model_max_length
    positions = getattr(config, "max_position_embeddings", None)
    if positions is None or tokenizer_limit <= positions:
        return int(min(tokenizer_limit, LONGEST_INPUT))
    # The tokenizer's limit is too high to be trusted, so derive a limit from the positions. Models
    # like RoBERTa reserve two of them: it has 514 positions for 512 tokens. To be safe, assume that
    # this model reserves two as well.
    return int(positions) - 2
