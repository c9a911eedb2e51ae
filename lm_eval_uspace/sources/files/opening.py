"""Choose the source for some saved answers: the files alone, or the files with a replay."""

from typing import TYPE_CHECKING, Any, TypeAlias

from lm_eval_uspace.model.options import CANNOT_STEER_MESSAGE, ModelOptions
from lm_eval_uspace.sources.files.saved import SavedAnswers
from lm_eval_uspace.sources.files.source import CANNOT_FORCE, FileSource
from lm_eval_uspace.store.settings import AUTHORS_IMPORT
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

# Importing `with_weights` loads torch, so `open_files` imports it only if there are weights.
if TYPE_CHECKING:
    from lm_eval_uspace.sources.files.with_weights import ReplayedFiles

_THINKING_ARGS = ("thinking", "think_end_token")
ImportSource: TypeAlias = "FileSource | ReplayedFiles"
"""Saved answers, with or without a replay."""


def open_files(saved: SavedAnswers, model_args: Json, recorders: dict[str, Any]) -> ImportSource:
    """Return the source of some saved answers, wrapped in a replay if there are weights for it.

    Args:
        saved: The answers, as read from their files.
        model_args: The user's `--model_args`. `pretrained` names the weights.
        recorders: A cache that one command's sources share, so that a model is loaded only once.
    """
    # Forcing the marker and steering both act during generation, but these answers are finished.
    if "think_budget" in model_args:
        raise UspaceError(CANNOT_FORCE)
    if "steer" in model_args:
        raise UspaceError(CANNOT_STEER_MESSAGE)
    if "replay" in model_args:
        raise UspaceError(
            "replay= applies only to a server. To replay saved answers, name the model's weights "
            "with pretrained=."
        )
    # With `trust_template=True`, the user confirms that the replay's chat template is the one with
    # which the answers were generated. It is removed because the recorder has no such argument.
    model_args = dict(model_args)
    trust_template = model_args.pop("trust_template", False)
    thinking_args = {name: model_args[name] for name in _THINKING_ARGS if name in model_args}
    source = FileSource(saved, ModelOptions(**thinking_args), trust_template=trust_template)

    # The authors' trace files hold only token ids, so they always need a replay. They name their
    # model, so `pretrained` is optional for them.
    is_authors_traces = saved.kind == AUTHORS_IMPORT
    needs_replay = "pretrained" in model_args or is_authors_traces
    if not needs_replay:
        # Without weights, only the thinking arguments may remain. The other two keys are included
        # for the error message, which lists the valid keys. The caller handles `run_dir`.
        valid_keys = (*_THINKING_ARGS, "pretrained", "run_dir")
        refuse_unknown_keys(model_args, valid_keys, "--model_args")
        return source
    from lm_eval_uspace.sources.files.with_weights import ReplayedFiles, shared_recorder

    return ReplayedFiles(source, shared_recorder(saved, model_args, recorders))
