"""A model's files, local or on the hub, and the hash that tells its weights from any others."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_digest

# In the order in which transformers and peft look for them.
WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)  # fmt: skip
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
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

    def sha256(self, names: Sequence[str] = WEIGHT_FILES) -> str:
        """Of the first of `names` that is there, and its config. A README does not count."""
        found = next(filter(None, map(self.file, names)), None)
        if found is None:
            raise UspaceError(
                f"{self.name} has none of {', '.join(names)}, or the hub cannot be reached. Check "
                "the name and revision, or pass a local folder."
            )
        paths = self._shards(found) if found.suffix == ".json" else [found]
        config = ADAPTER_CONFIG if found.name in ADAPTER_FILES else "config.json"
        return digest([file_digest(path) for path in (*paths, self.file(config)) if path])

    def folder(self, names: Sequence[str]) -> str:
        """A local folder with its config and the first of `names`. In one, no revision matters."""
        self.sha256(names)
        return str(self.at_hand()[0].parent)

    def at_hand(self) -> list[Path]:
        """The files that are on this machine already. It downloads nothing."""
        folder = Path(self.name, self.hub_args.get("subfolder", ""))
        if not folder.is_dir():
            config = self.file("config.json") or self.file(ADAPTER_CONFIG)
            if config is None:
                return []
            folder = config.parent
        return sorted(path for path in folder.iterdir() if path.is_file())

    def _shards(self, index: Path) -> list[Path]:
        paths = []
        for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            if (path := self.file(name)) is None:
                raise UspaceError(f"{self.name} lacks {name}. Download the model again.")
            paths.append(path)
        return paths
