"""A model's files, local or on the hub, and the hash that tells its weights from any others."""

import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import PreTrainedModel

from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json, digest, file_digest

# In the order in which transformers and peft look for them.
WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json", "adapter_model.safetensors", "adapter_model.bin",
)  # fmt: skip
HUB_ARGS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")


@dataclass(frozen=True)
class Checkpoint:
    """A folder, or a name on the hub with the arguments that find it."""

    name: str
    hub_args: Json = field(default_factory=dict)

    def file(self, name: str) -> Path | None:
        if Path(self.name).is_dir():
            path = Path(self.name, self.hub_args.get("subfolder", ""), name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, **self.hub_args))
        except EntryNotFoundError:
            return None

    def commit(self) -> str | None:
        """What the revision stands for, as the hub's cache names it. A local folder has none."""
        path = None if Path(self.name).is_dir() else self.file("config.json")
        folders = path.parents if path else ()
        return next((one.name for one in folders if one.parent.name == "snapshots"), None)

    def sha256(self, only: str | None = None) -> str:
        """Of the weights and their config. An edit of a README on the hub leaves it the same."""
        found = next(filter(None, map(self.file, [only] if only else WEIGHT_FILES)), None)
        if found is None:
            raise UspaceError(
                f"{self.name} has none of {only or ', '.join(WEIGHT_FILES[:4])}, or the hub "
                "cannot be reached. Check the name and revision, or pass a local folder."
            )
        paths = self._shards(found) if found.suffix == ".json" else [found]
        config = "adapter_config.json" if found.name.startswith("adapter") else "config.json"
        return digest([file_digest(path) for path in (*paths, self.file(config)) if path])

    def _shards(self, index: Path) -> list[Path]:
        paths = []
        for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            if (path := self.file(name)) is None:
                raise UspaceError(f"{self.name} lacks {name}. Download the model again.")
            paths.append(path)
        return paths


def loaded_sha256(model: PreTrainedModel) -> str:
    """For a model that was handed over in memory, and may differ from any file."""
    checksum = hashlib.sha256(model.config.to_json_string().encode())
    for name, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise UspaceError("An offloaded model cannot be hashed. Pass its name or folder.")
        checksum.update(name.encode())
        checksum.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()
