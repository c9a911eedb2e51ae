"""A small model that reads texts or pairs of texts, in batches of about one length."""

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

BATCH_TOKENS = 1024
ACCELERATOR_BATCH_TOKENS = 8192


@dataclass(frozen=True)
class TextCheckpoint:
    """Which model it is. Nothing here loads its weights."""

    given: str
    """A folder, a hub name, or `name@revision`."""
    option: str
    """The command's option that chose it, for messages."""
    dtype: str
    device: str

    @cached_property
    def files(self) -> Checkpoint:
        if Path(self.given).expanduser().is_dir():
            return Checkpoint(str(Path(self.given).expanduser()))
        name, _, revision = self.given.partition("@")
        return Checkpoint(name, {"revision": revision} if revision else {})

    @cached_property
    def config(self) -> PretrainedConfig:
        return self.fetch(AutoConfig)

    @cached_property
    def identity(self) -> dict[str, str]:
        """A folder goes by its contents, so that it can be moved but not changed unnoticed."""
        _ = self.config
        name = self.files.name
        if Path(name).is_dir():
            name, version = Path(name).resolve().name, self.files.sha256()
        else:
            # The hub's cache names a large file by its hash, so one that was overwritten shows.
            blobs = [path.resolve() for path in self.files.at_hand()]
            altered = any(len(one.name) == 64 and file_digest(one) != one.name for one in blobs)
            version = self.files.sha256() if altered else self.files.commit() or ""
        return {"model": name, "version": version[:12], "dtype": self.dtype}

    def fetch(self, auto_class: Any, **more: Any) -> Any:
        files = self.files
        try:
            return auto_class.from_pretrained(
                files.name, trust_remote_code=False, **files.hub_args, **more
            )
        except Exception as error:  # The hub, safetensors and tokenizers each have their own.
            raise self.error(f"cannot be loaded ({error})") from error

    def load_model(self, auto_class: Any, **more: Any) -> Any:
        """Load the weights with a transformers class, without hub kernels."""
        config = self.fetch(AutoConfig)
        dequantise_on_loading(config)
        remedy = f"Choose another model with {self.option}."
        try:
            with (
                no_hub_kernels(self.given, remedy),
                our_progress_bars(),
                require_all_weights(self.given, remedy),
            ):
                model = auto_class.from_pretrained(
                    self.files.name,
                    config=config,
                    trust_remote_code=False,
                    use_kernels=False,
                    **self.files.hub_args,
                    **more,
                )
            return model.to(self.device).eval()
        except UspaceError:
            raise
        except Exception as error:  # The hub and safetensors each have their own.
            raise self.error(f"cannot be loaded ({error})") from error

    def download(self) -> None:
        """Its weights and tokenizer, without loading the weights."""
        self.files.sha256()
        self.fetch(AutoTokenizer)

    def json(self, name: str) -> Any:
        try:
            path = self.files.file(name)
            return json.loads(path.read_bytes()) if path else None
        except (OSError, ValueError) as error:
            raise self.error(f"has an unreadable {name} ({error})") from error

    def error(self, problem: str) -> UspaceError:
        return UspaceError(f"{self.given} {problem}. Choose another model with {self.option}.")


class TextModel:
    def __init__(
        self, checkpoint: TextCheckpoint, auto_class: Any, most_tokens: int | None = None
    ) -> None:
        # An answer that spells out a special token must not act as one. The end of a long text
        # is kept, since that is where the answer is.
        self.tokenizer = checkpoint.fetch(
            AutoTokenizer, split_special_tokens=True, truncation_side="left", padding_side="right"
        )
        dtype = getattr(torch, checkpoint.dtype)
        model = checkpoint.load_model(auto_class, dtype=dtype)
        if self.tokenizer.pad_token is None:
            raise checkpoint.error("has no padding token")
        self.model = model
        self.most_tokens = most_tokens or _most_tokens(self.tokenizer, model.config)

    @torch.inference_mode()
    @no_cudnn_attention()
    def read(
        self, inputs: Sequence[Any], take: Callable[[Any, Tensor], Tensor]
    ) -> tuple[Tensor, list[bool]]:
        """What `take` makes of the output and the mask, a row an input; and which were cut."""
        sizes = [len(ids) for ids in self.tokenizer(list(inputs), verbose=False)["input_ids"]]
        order = sorted(range(len(inputs)), key=lambda index: -sizes[index])
        room = BATCH_TOKENS if self.model.device.type == "cpu" else ACCELERATOR_BATCH_TOKENS
        parts, done = [], 0
        while done < len(order):
            count = max(1, room // min(sizes[order[done]], self.most_tokens))
            batch = self._encode([inputs[index] for index in order[done : done + count]])
            parts.append(take(self.model(**batch), batch["attention_mask"]).float().cpu())
            done += count
        rows = torch.cat(parts)[torch.tensor(order).argsort()]
        if not rows.isfinite().all():
            raise FloatingPointError("the comparing model's output is not finite: use float32")
        return rows, [size > self.most_tokens for size in sizes]

    def _encode(self, inputs: list[Any]) -> Any:
        return self.tokenizer(
            inputs, padding=True, truncation=True, max_length=self.most_tokens, return_tensors="pt"
        ).to(self.model.device)


class Entailment:
    """Whether one text entails another, by an NLI model."""

    def __init__(self, checkpoint: TextCheckpoint) -> None:
        labels = checkpoint.config.id2label
        found = [index for index, name in labels.items() if name.lower().startswith("entail")]
        if len(found) != 1 or len(labels) < 2:
            names = ", ".join(labels.values())
            raise checkpoint.error(
                f"is no NLI model that names its entailment label: it has {names}"
            )
        self.label = int(found[0])
        self.against = [int(i) for i, name in labels.items() if name.lower().startswith("contra")]
        self.model = TextModel(checkpoint, AutoModelForSequenceClassification)

    def __call__(self, pairs: Sequence[tuple[str, str]]) -> tuple[list[bool], list[bool]]:
        """For each premise and hypothesis: whether it is entailed, and whether it was cut."""
        if not pairs:
            return [], []
        logits, cut = self.model.read(pairs, lambda output, _mask: output.logits)
        return (logits.argmax(-1) == self.label).tolist(), cut

    def chances(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Of entailment and of contradiction. Without such a label, that is all the rest."""
        chances = self.model.read(pairs, lambda output, _mask: output.logits)[0].softmax(-1)
        entailed = chances[:, self.label]
        denied = chances[:, self.against].sum(-1) if self.against else 1 - entailed
        return list(zip(entailed.tolist(), denied.tolist(), strict=True))


def _most_tokens(tokenizer: Tokenizer, config: PretrainedConfig) -> int:
    stated, positions = tokenizer.model_max_length, getattr(config, "max_position_embeddings", None)
    if positions is None or stated <= positions:
        return int(min(stated, 1 << 20))
    return int(positions) - 2  # RoBERTa and its kin keep two positions for themselves.
