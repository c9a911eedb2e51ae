"""Hash a model's weights, so that a run holds the answers of one model and of no other.

`StoredWeights` is for a model in files, and `LiveWeights` for one that was passed as a Python
object. Both classes have the same four members:

- `sha256()` hashes the weights. It is part of a run's fingerprint.
- `extras_sha256()` hashes what else changes the output: the custom code of a model in files, or the
  adapter settings of a model in memory. It returns None if there is nothing to hash.
- `change_stamp()` returns a value that is quick to compute, and changes when the weights or the
  config change. It shows whether the model was trained or overwritten since it was hashed.
- `has_adapter` says whether the base model is changed by an adapter, such as LoRA, or by a *delta*,
  which is a checkpoint of differences that lm-eval adds to the base model's weights.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import is_peft_available

from lm_eval_uspace.model.architecture import is_adapter_layer
from lm_eval_uspace.model.checkpoint import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, Checkpoint
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_digest

ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
"""The attributes, besides the weights, that change the output of a PEFT adapter layer."""
INT64_BYTES = 8


def adapter_checkpoint(load_args: Json, argument: str) -> Checkpoint:
    """Return the checkpoint of an adapter (if `argument` is "peft") or of a delta (if "delta").

    `load_args` holds the arguments with which the model is loaded, such as `peft=FOLDER`.
    """
    return Checkpoint(load_args[argument], {"revision": load_args["adapter_revision"]})


class WeightFiles(NamedTuple):
    """A checkpoint (a folder or a hub repository), and the possible names of its weights file."""

    checkpoint: Checkpoint
    names: Sequence[str]


class StoredWeights:
    """The weights of a base model in files, and those that are loaded on top of it.

    Attributes:
        base: The files of the base model.
        additions: The files of each PEFT adapter or delta that is loaded on top.
    """

    def __init__(self, checkpoint: Checkpoint, config: PretrainedConfig, load_args: Json) -> None:
        self.config = config
        # A config's `auto_map` names classes in the checkpoint's own Python files.
        self.runs_custom_code = bool(
            load_args.get("trust_remote_code") and getattr(config, "auto_map", None)
        )
        self.additions: list[WeightFiles] = []
        base = checkpoint
        # If PEFT is installed and the checkpoint contains an adapter, transformers loads it.
        adapter_config = checkpoint.file(ADAPTER_CONFIG) if is_peft_available() else None
        if adapter_config:
            self.additions.append(WeightFiles(checkpoint, ADAPTER_FILES))
            # We expect a local folder to hold the base model too. For an adapter on the hub, the
            # base model is in another repository, which the adapter's config names.
            if not checkpoint.is_local:
                base_name = json.loads(adapter_config.read_bytes())["base_model_name_or_path"]
                base = Checkpoint(base_name, checkpoint.hub_args)
        for argument, names in (("peft", ADAPTER_FILES), ("delta", WEIGHT_FILES)):
            if load_args.get(argument):
                self.additions.append(WeightFiles(adapter_checkpoint(load_args, argument), names))
        # An argument or the config can name the weights' file, in place of the usual names.
        named_file = load_args.get("gguf_file") or getattr(config, "transformers_weights", None)
        self.base = WeightFiles(base, [named_file] if named_file else WEIGHT_FILES)

    @property
    def has_adapter(self) -> bool:
        """Whether an adapter or a delta is loaded on top of the base model."""
        return bool(self.additions)

    def sha256(self) -> str:
        """Hash the files of the base model and of all that is loaded on top of it."""
        return digest([part.checkpoint.sha256(part.names) for part in (self.base, *self.additions)])

    def extras_sha256(self) -> str | None:
        """Hash the checkpoint's Python files, or return None if the model runs no custom code.

        Code that the config takes from another repository is not hashed.
        """
        if not self.runs_custom_code:
            return None
        checkpoint = self.base.checkpoint
        for class_path in self.config.auto_map.values():  # Such as "module.Class".
            if not isinstance(class_path, str):  # Skip the tokenizer's entry, which is a list.
                continue
            is_in_other_repository = "--" in class_path  # As in "repository--module.Class".
            if not is_in_other_repository:
                module = class_path.partition(".")[0]
                checkpoint.file(f"{module}.py")  # Download it, so that `local_files` lists it.
        code_files = [path for path in checkpoint.local_files() if path.suffix == ".py"]
        return digest({path.name: file_digest(path) for path in code_files})

    def change_stamp(self) -> object:
        """Return each file's size and times, which are quick to read and change with any write."""
        stamps = []
        for part in (self.base, *self.additions):
            for path in part.checkpoint.local_files():
                status = path.stat()
                # Both times are needed: tools such as `cp -p` can keep the old mtime, and on
                # Windows the ctime is only the time at which the file was created.
                stamps.append((path, status.st_size, status.st_ctime_ns, status.st_mtime_ns))
        return stamps


class LiveWeights:
    """The weights of a model that was passed in memory, which may differ from any file."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @property
    def has_adapter(self) -> bool:
        """Whether any of the model's layers has a PEFT adapter."""
        return any(is_adapter_layer(module) for module in self.model.modules())

    def sha256(self) -> str:
        """Hash the config, and the name and bytes of every tensor."""
        checksum = hashlib.sha256(self.model.config.to_json_string().encode())
        for name, raw_bytes in self._tensors_as_bytes():
            checksum.update(name.encode())
            checksum.update(raw_bytes.cpu().numpy().data)
        # Hashing the hash adds nothing, but removing this step would change stored fingerprints.
        return digest([checksum.hexdigest()])

    def extras_sha256(self) -> str | None:
        """Hash which adapters are on and how strongly. Return None if the model has no adapter."""
        switches = []
        for module in self.model.modules():
            if is_adapter_layer(module):
                switches += [repr(getattr(module, name, None)) for name in ADAPTER_SWITCHES]
        return digest(switches) if switches else None

    def change_stamp(self) -> object:
        """Return a checksum of each tensor, and the settings that can be edited in memory.

        Those settings are the config, the generation config and the adapters' switches.
        Computing the checksums takes about as long as generating one token. `sha256` is far slower.
        """
        checksums = [_quick_checksum(raw_bytes) for _, raw_bytes in self._tensors_as_bytes()]
        config = self.model.config.to_json_string()
        generation_config = self.model.generation_config.to_json_string()
        return checksums, config, generation_config, self.extras_sha256()

    def _tensors_as_bytes(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor's name, and its contents as a flat tensor of bytes."""
        for name, tensor in self.model.state_dict().items():
            if tensor.is_meta:  # Offloading to CPU or disk leaves a placeholder without data.
                raise UspaceError("An offloaded model cannot be hashed. Pass its name or folder.")
            # Flatten the tensor, and then read the same memory as bytes. No value is converted.
            yield name, tensor.detach().contiguous().view(-1).view(torch.uint8)


def _quick_checksum(raw_bytes: Tensor) -> tuple[int, int]:
    """Return two sums: of the bytes read as 64-bit integers, and of the remaining single bytes.

    Summing int64 values is faster than summing bytes. If the bytes are too few for one int64, or
    are not aligned as torch requires, the first sum is 0 and the second covers all of them.
    """
    is_aligned = raw_bytes.storage_offset() % INT64_BYTES == 0
    if not is_aligned or len(raw_bytes) < INT64_BYTES:
        return 0, int(raw_bytes.sum())
    end = len(raw_bytes) - len(raw_bytes) % INT64_BYTES
    return int(raw_bytes[:end].view(torch.int64).sum()), int(raw_bytes[end:].sum())
