"""What tells a model from any other: every file that is loaded, or every tensor in memory."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import PretrainedConfig, PreTrainedModel
from transformers.utils import is_peft_available

from lm_eval_uspace.model.architecture import is_adapted
from lm_eval_uspace.model.checkpoint import ADAPTER_CONFIG, ADAPTER_FILES, WEIGHT_FILES, Checkpoint
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest, file_digest

# What a PEFT layer computes with, beside its weights.
ADAPTER_SWITCHES = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def adapter_checkpoint(load_args: Json, name: str) -> Checkpoint:
    """Of the argument `peft` or `delta`."""
    return Checkpoint(load_args[name], {"revision": load_args["adapter_revision"]})


class StoredWeights:
    """A checkpoint, and what is loaded on top of it."""

    def __init__(self, checkpoint: Checkpoint, config: PretrainedConfig, load_args: Json) -> None:
        self.base = checkpoint
        only = load_args.get("gguf_file") or getattr(config, "transformers_weights", None)
        self.names = [only] if only else WEIGHT_FILES
        self.has_code = bool(
            load_args.get("trust_remote_code") and getattr(config, "auto_map", None)
        )
        self.config = config
        self.on_top: list[tuple[Checkpoint, tuple[str, ...]]] = []
        # transformers loads an adapter that lies beside the weights, without being asked.
        if is_peft_available() and (adapter := checkpoint.file(ADAPTER_CONFIG)):
            self.on_top.append((checkpoint, ADAPTER_FILES))
            if not Path(checkpoint.name).is_dir():
                base = json.loads(adapter.read_bytes())["base_model_name_or_path"]
                self.base = Checkpoint(base, checkpoint.hub_args)
        for name, files in (("peft", ADAPTER_FILES), ("delta", WEIGHT_FILES)):
            if load_args.get(name):
                self.on_top.append((adapter_checkpoint(load_args, name), files))

    @property
    def adapted(self) -> bool:
        return bool(self.on_top)

    def sha256(self) -> str:
        return digest(
            [self.base.sha256(self.names), *(one.sha256(names) for one, names in self.on_top)]
        )

    def extras_sha256(self) -> str | None:
        """Of the model's own code, where it runs any."""
        if not self.has_code:
            return None
        for target in self.config.auto_map.values():
            if isinstance(target, str) and "--" not in target:
                self.base.file(f"{target.partition('.')[0]}.py")
        files = [path for path in self.base.at_hand() if path.suffix == ".py"]
        return digest({path.name: file_digest(path) for path in files})

    def stamp(self) -> object:
        """Quick to take, and different once any file has been written."""
        files = [
            path for one in (self.base, *(one for one, _ in self.on_top)) for path in one.at_hand()
        ]
        return [
            (path, path.stat().st_size, path.stat().st_ctime_ns, path.stat().st_mtime_ns)
            for path in files
        ]


class LiveWeights:
    """A model that was handed over in memory, and may differ from any file."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model

    @property
    def adapted(self) -> bool:
        return any(map(is_adapted, self.model.modules()))

    def sha256(self) -> str:
        checksum = hashlib.sha256(self.model.config.to_json_string().encode())
        for name, data in self._bytes():
            checksum.update(name.encode())
            checksum.update(data.cpu().numpy().data)
        return digest([checksum.hexdigest()])

    def extras_sha256(self) -> str | None:
        """Of which adapters are switched on, and how strongly."""
        layers = filter(is_adapted, self.model.modules())
        switches = [repr(getattr(one, name, None)) for one in layers for name in ADAPTER_SWITCHES]
        return digest(switches) if switches else None

    def stamp(self) -> object:
        """Sums of the raw bytes. They cost about one decoding step, where a hash costs many."""
        sums = []
        for _, data in self._bytes():
            whole = len(data) // 8 * 8 if data.storage_offset() % 8 == 0 else 0
            sums.append(
                (int(data[:whole].view(torch.int64).sum()) if whole else 0, int(data[whole:].sum()))
            )
        configs = self.model.config.to_json_string(), self.model.generation_config.to_json_string()
        return sums, configs, self.extras_sha256()

    def _bytes(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.model.state_dict().items():
            if tensor.is_meta:
                raise UspaceError("An offloaded model cannot be hashed. Pass its name or folder.")
            yield name, tensor.detach().contiguous().view(-1).view(torch.uint8)
