"""Make sure that vLLM loads the same model files as transformers does.

vLLM generates the answers, and transformers then replays them to compute the scores. If vLLM loaded
other files, the answers and the scores could come from different weights. Also, a run's fingerprint
includes hashes of only the files that transformers loads, which are called the *hashed* files here.
A change to any other file would go unnoticed when the run resumes.
"""

from lm_eval_uspace.model.checkpoint import Checkpoint
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

TRANSFORMERS_FORMAT = "hf"
"""vLLM's name for the format of transformers' files."""
HASHED_FORMATS = {
    "load_format": (TRANSFORMERS_FORMAT, "safetensors", "fastsafetensors", "instanttensor"),
    "config_format": (TRANSFORMERS_FORMAT,),
}
"""The values of each format argument under which vLLM reads the files that we hash."""
PATH_ARGS = ("model", "model_weights", "hf_config_path")
"""The arguments with which vLLM would load the weights or their config from another location."""
# A checkpoint has its weights either in a single file, or in several that an index file lists.
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"


def file_formats(args: Json) -> Json:
    """Return the `load_format` and `config_format` for vLLM: the user's, or else transformers'.

    The choice is never left to vLLM, whose "auto" prefers Mistral's `consolidated*.safetensors`
    and `params.json` in a repository that has both formats.
    """
    formats = {}
    for name in HASHED_FORMATS:
        is_chosen = args.get(name) not in (None, "auto")
        formats[name] = args[name] if is_chosen else TRANSFORMERS_FORMAT
    return formats


def refuse_unhashed_files(checkpoint: Checkpoint, args: Json) -> None:
    """Raise `UspaceError` if vLLM, under these arguments, would load a file that is not hashed."""
    refused = [name for name in PATH_ARGS if args.get(name)]
    for name, value in file_formats(args).items():
        if value not in HASHED_FORMATS[name]:
            refused.append(name)
    if refused:
        given = ",".join(f"{name}={args[name]}" for name in refused)
        raise UspaceError(
            f"With {given}, vLLM can load other files than those that the run's fingerprint "
            f"covers and that the scores come from. Drop {' and '.join(refused)}, and set "
            "pretrained= to a model in transformers' format."
        )

    stray_files = ", ".join(_stray_weight_files(checkpoint))
    if stray_files:
        raise UspaceError(
            f"vLLM would load {stray_files} from {checkpoint.name}, which the run's fingerprint "
            "and the scores would not cover. Move those weights out of the folder, or use "
            "--model uspace-hf."
        )


def _stray_weight_files(checkpoint: Checkpoint) -> list[str]:
    """Return the names of the files in a local folder that vLLM loads and transformers does not.

    vLLM loads the files that the index lists or, without an index, every .safetensors file.
    transformers loads `model.safetensors` if it exists, and otherwise the files in the index.
    """
    # A repository on the hub is not checked. `local_files` would list only its downloaded files.
    if not checkpoint.is_local:
        return []
    names = [path.name for path in checkpoint.local_files()]
    if _INDEX_FILE in names and _SINGLE_FILE not in names:
        return []  # Both libraries load the files that the index lists.
    # Here transformers loads no .safetensors file except `model.safetensors`. Any other is stray.
    return [name for name in names if name.endswith(".safetensors") and name != _SINGLE_FILE]
