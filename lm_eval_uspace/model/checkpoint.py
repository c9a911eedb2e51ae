"""Find a model's files, in a local folder or on the Hugging Face hub, and hash its weights.

The hash is part of a run's fingerprint. It depends on the files' contents and not on their paths,
so a run can resume with a copy of the model.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_digest

# The file names are in the order in which transformers and peft look for them. If the weights are
# split over several files, the `.index.json` file lists those files.
WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)  # fmt: skip
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
MODEL_CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
HUB_ARGS = ("revision", "subfolder", "token", "cache_dir", "local_files_only")
"""The model arguments that say how to find a repository's files."""


@dataclass(frozen=True)
class Checkpoint:
    """The files of one model or adapter."""

    name: str
    """A local folder, or a repository on the hub."""
    hub_args: Json = field(default_factory=dict)
    """Values for any of `HUB_ARGS`. In a local folder, only `subfolder` matters."""

    @property
    def is_local(self) -> bool:
        """Whether `name` is a local folder."""
        return Path(self.name).is_dir()

    def file(self, name: str) -> Path | None:
        """Return a file's local path, and download the file first if need be.

        The result is None if the checkpoint lacks the file. It is also None if the file is not
        cached and the hub cannot be reached.
        """
        if self.is_local:
            path = Path(self.name, self.hub_args.get("subfolder", ""), name)
            return path if path.is_file() else None
        try:
            return Path(hf_hub_download(self.name, name, **self.hub_args))
        except EntryNotFoundError:  # The hub's client raises this in both cases.
            return None

    def commit(self) -> str | None:
        """Return the hub's commit hash, or None for a local folder or if the commit is unknown."""
        config = None if self.is_local else self.file(MODEL_CONFIG)
        if config is None:
            return None
        # The hub's cache keeps a revision's files under snapshots/COMMIT/, so the path of any one
        # file shows the commit.
        for folder in config.parents:
            if folder.parent.name == "snapshots":
                return folder.name
        return None

    def sha256(self, names: Sequence[str] = WEIGHT_FILES) -> str:
        """Hash the weights and their config, downloading them if need be.

        Other files, such as a README, are not hashed.

        Args:
            names: The possible names of the weights file. The first file that exists is used.
        """
        weights = self._first_existing(names)
        # A .json file holds no weights itself. It lists the files that do.
        is_index = weights.suffix == ".json"
        paths = self._files_in_index(weights) if is_index else [weights]
        config = self.file(ADAPTER_CONFIG if weights.name in ADAPTER_FILES else MODEL_CONFIG)
        if config:
            paths.append(config)
        return digest([file_digest(path) for path in paths])

    def folder(self, names: Sequence[str]) -> str:
        """Download the config and the weights if need be, and return the folder that holds them.

        `names` lists the possible names of the weights file. For a hub model, the result is the
        folder of its revision in the hub's cache, so even a loader that has no `revision` argument
        can load that revision.
        """
        self.sha256(names)  # The hash is not needed, but computing it downloads the files.
        any_file = self.local_files()[0]  # All these files are in the same folder.
        return str(any_file.parent)

    def local_files(self) -> list[Path]:
        """Return all files in the checkpoint's local folder. At most the config is downloaded."""
        folder = Path(self.name, self.hub_args.get("subfolder", ""))
        if not folder.is_dir():
            # `name` is a repository on the hub. The hub's cache has a folder for each revision,
            # and downloading the small config file tells us which folder that is.
            config = self.file(MODEL_CONFIG) or self.file(ADAPTER_CONFIG)
            if config is None:
                return []
            folder = config.parent
        return sorted(path for path in folder.iterdir() if path.is_file())

    def _first_existing(self, names: Sequence[str]) -> Path:
        """Return the path of the first of these files that the checkpoint has, or raise."""
        for name in names:
            path = self.file(name)
            if path:
                return path
        raise UspaceError(
            f"{self.name} has none of {', '.join(names)}, or the hub cannot be reached. Check "
            "the name and revision, or pass a local folder."
        )

    def _files_in_index(self, index: Path) -> list[Path]:
        """Return the weight files that an `.index.json` file lists."""
        file_by_weight = json.loads(index.read_bytes())["weight_map"]
        paths = []
        for name in sorted(set(file_by_weight.values())):
            path = self.file(name)
            if path is None:
                raise UspaceError(f"{self.name} lacks {name}. Download the model again.")
            paths.append(path)
        return paths


def from_pretrained(auto_class: Any, files: Checkpoint, load_args: Json, /, **options: Any) -> Any:
    """Load a config or a tokenizer of the model that `--model_args` names.

    Args:
        auto_class: The transformers class whose `from_pretrained` is called, such as `AutoConfig`.
        files: Where to load from.
        load_args: The model's loading arguments. Only `gguf_file` and `trust_remote_code` are read.
        **options: Further arguments for the class's `from_pretrained`.
    """
    args = {**files.hub_args, **options}
    if load_args.get("gguf_file"):
        args["gguf_file"] = load_args["gguf_file"]
    trust = bool(load_args.get("trust_remote_code"))
    try:
        return auto_class.from_pretrained(files.name, trust_remote_code=trust, **args)
    except (OSError, ValueError, ImportError) as error:
        raise UspaceError(
            f"Cannot load {files.name}: {error}\nCheck pretrained and revision in --model_args."
        ) from error
