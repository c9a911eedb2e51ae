"""`RunFolder`, which holds what all cells of a run share: the manifest and the basis.

Each `Cell` gets its run's model and settings from a `RunFolder`. `Run`, in `run.py`, is the
subclass that also lists the cells.
"""

import json
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.request_settings import MAX_REQUEST_VALUES
from lm_eval_uspace.store.schema import diff, setting_names
from lm_eval_uspace.store.settings import COMPLETION_IMPORT, RunSettings
from lm_eval_uspace.store.trace import AnswerOrigin, Floats32
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, file_lock, write_atomically, write_json

if TYPE_CHECKING:  # Python 3.10 has no `typing.Self`.
    from typing_extensions import Self

FORMAT = 4
"""The version of the folder format that this release writes."""
MANIFEST = "manifest.json"
BASIS = "basis.safetensors"


def read_json(path: Path) -> Any:
    """Read a JSON file of a run folder, or raise an `UspaceError` that says how to restore it."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UspaceError(
            f"Cannot read {path} ({error}). Restore it from a copy, or delete it and run the "
            "command that made it again: finished traces are kept."
        ) from error


@dataclass(frozen=True, eq=False)
class RunFolder:
    """A run folder that has been opened: its manifest and its basis."""

    path: Path
    manifest: Json

    @classmethod
    def open(cls, path: Path) -> "Self":
        """Open the run folder at `path`.

        Raises:
            UspaceError: If it is not a run folder, or a newer release wrote it.
        """
        manifest = read_json(path / MANIFEST)
        version = manifest.get("format") if isinstance(manifest, dict) else None
        if not isinstance(version, int):
            raise UspaceError(f"{path} is not a run folder: its {MANIFEST} names no format.")
        if version > FORMAT:
            raise UspaceError(
                f"{path} is in format {version}, and this release reads up to {FORMAT}. "
                "Upgrade lm-eval-uspace. The folder was not changed."
            )
        return cls(path, manifest)

    @classmethod
    def create(
        cls, path: Path, *, model: str, settings: RunSettings, basis: Floats32 | None, **more: Any
    ) -> "Self":
        """Create a run folder, and return it opened.

        The folder is written under a temporary name and then renamed, so that it appears whole.
        If two processes create it at once, the first one's basis and manifest stay.

        Args:
            path: The new folder.
            model: The model's name.
            settings: The run's settings.
            basis: The basis [hidden size, 4], or None for a run without one.
            **more: Further fields for the manifest.
        """
        staged = path.with_name(f".{uuid.uuid4().hex}.tmp")
        header = {"format": FORMAT, "model": model, "fingerprint": settings.fingerprint}
        # A later release may increase `format` when it writes to this folder. `first_format` never
        # changes, so it records the format in which the folder was created.
        header["first_format"] = FORMAT
        try:
            if basis is not None:
                # safetensors needs an array that is laid out row by row, which is C order.
                write_atomically(staged / BASIS, save({"basis": basis.copy(order="C")}))
            write_json(staged / MANIFEST, {**header, "settings": settings.to_json(), **more})
            staged.rename(path)
        except OSError:
            # The rename fails if `path` already holds files: another process created the run first,
            # or the user deleted a damaged manifest. Move in only the files that `path` lacks.
            # If writing failed instead and `path` still has no manifest, `open` raises below.
            for name in (BASIS, MANIFEST):
                if (staged / name).exists() and not (path / name).exists():
                    (staged / name).replace(path / name)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return cls.open(path)

    def note(self, fields: Json) -> None:
        """Record these fields in the manifest, and save the manifest if any of them changed.

        Do not use this to change the run's settings.
        """
        if any(self.manifest.get(name) != value for name, value in fields.items()):
            self.manifest.update(fields)
            write_json(self.path / MANIFEST, self.manifest)

    @contextmanager
    def locked_manifest(self) -> Iterator[Json]:
        """Lock the manifest for the `with` block, and yield it freshly read from the disk.

        Call `note` inside this block if the new value is computed from a field that other processes
        may also write.
        """
        with file_lock(self.path / f".{MANIFEST}.lock"):
            self.manifest.update(read_json(self.path / MANIFEST))
            yield self.manifest

    @property
    def model(self) -> str:
        """The model's name."""
        return str(self.manifest["model"])

    @property
    def fingerprint(self) -> str:
        """The hash of the settings, as it was computed when the run was created."""
        return str(self.manifest["fingerprint"])

    @cached_property
    def settings(self) -> RunSettings:
        """The run's settings, converted to the current format if an older release stored them."""
        try:
            return legacy.read_settings(self.manifest)
        except UspaceError as error:
            raise UspaceError(
                f"Cannot read the settings in {self.path / MANIFEST}: {error} If a newer release "
                "wrote them, upgrade lm-eval-uspace. Otherwise restore the file."
            ) from error

    @cached_property
    def origin(self) -> AnswerOrigin:
        """The model and settings that produced this run's answers, for a gate to check."""
        return AnswerOrigin(
            model=self.model,
            settings=self.settings,
            served_model=self._served_model(),
            requests=self._complete_request_values(),
        )

    def _served_model(self) -> str:
        """Return the model's name as its server reports it, or "" if that is unknown."""
        served_model: str = self.manifest.get("server", {}).get("served_model", "")
        source_info = self.settings.engine  # The source's name and options, if recorded.
        if source_info and self.settings.imported_from == COMPLETION_IMPORT:
            # An import of chat completions stores the served model in the source's options instead.
            served_model = source_info.options["model"]
        return served_model

    def _complete_request_values(self) -> dict[str, list]:
        """Return the values that each setting had in imported requests, such as [0, 0.7].

        The manifest stops recording a setting's values once it has `MAX_REQUEST_VALUES + 1` of
        them. Such a setting is left out, because its list may be incomplete.
        """
        return {
            name: values
            for name, values in self.manifest.get("requests", {}).items()
            if len(values) <= MAX_REQUEST_VALUES
        }

    def differences(self, settings: RunSettings, *, tokens_only: bool = False) -> list[str]:
        """Return the names of the settings in which this run differs from `settings`.

        Args:
            settings: The settings to compare with.
            tokens_only: Whether to list only settings that change which tokens are generated.
        """
        # An older release may not have recorded every setting. Such settings are not compared.
        other = legacy.comparable_settings(settings, self.manifest)
        if tokens_only:
            return setting_names(self.settings.token_differences(other))
        return setting_names(diff(self.settings, other))

    def require_weights(self) -> None:
        """Raise an `UspaceError` unless local weights generated or replayed the answers."""
        if not self.settings.weights:
            # The answers were either imported or came from a server. To replay them on weights, an
            # import takes the argument `pretrained`, and a run on a server takes `replay`.
            argument = "pretrained=WEIGHTS" if self.settings.imported_from else "replay=WEIGHTS"
            raise UspaceError(
                f"This needs the model's weights, and {self.path} was made without them. Run its "
                f"command again with {argument} in --model_args. The stored answers are reused."
            )

    @property
    def block(self) -> int | None:
        """The block at which the read-out is taken. None for a run without weights."""
        return self.settings.block

    @cached_property
    def basis(self) -> Floats32 | None:
        """The basis [hidden size, 4], with orthonormal columns. None for a run without one."""
        if not self.settings.has_basis:
            return None
        try:
            return load_file(self.path / BASIS)["basis"]
        except (OSError, KeyError, SafetensorError) as error:
            raise UspaceError(
                f"Cannot read {self.path / BASIS} ({error}). Restore it from a copy, because the "
                "traces' coordinates were measured along this basis."
            ) from error
