"""Refuse a checkpoint that lacks weights, or whose weights have other shapes than its config says.

transformers and peft fill a missing weight with random values, print a warning and go on. A run
would then give numbers for a model that does not exist. Every model that we load is therefore
loaded within `require_all_weights`, which listens to what the two libraries report.

We cannot use `from_pretrained(output_loading_info=True)` instead, for two reasons. lm-eval does not
support that argument. And if a folder has both a model and an adapter, such as a LoRA, the returned
information covers only the adapter.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from transformers import modeling_utils
from transformers.integrations import peft as peft_integration

from lm_eval_uspace.utils.errors import UspaceError

UNUSED_WEIGHT = re.compile(r"^pooler\.|vision|visual|image|audio|multi_?modal")
"""Weights that our results do not depend on, such as `model.vision_tower.layers.0.mlp.weight`.

These weights may be missing. A multimodal checkpoint is sometimes published without its vision or
audio part, and an embedding model without its pooler (`pooler.dense.weight`), a final layer whose
output we do not use.
"""
MISSING_FROM_ADAPTER = re.compile(r".*missing adapter keys.*?\[(?P<names>.*?)\]")
"""peft's warning, as in `Found missing adapter keys: ['a.lora_A.weight', 'b.lora_A.weight']`."""
MISMATCHED_IN_ADAPTER = re.compile(r"size mismatch for (\S+):")
"""A line of torch's error for an adapter, as in `size mismatch for a.lora_A.weight: copying`."""
MOST_NAMED = 6
"""The most weights that an error message lists. One lost file can leave hundreds missing."""


@contextmanager
def require_all_weights(model_name: str, remedy: str) -> Iterator[None]:
    """Check every model and adapter that is loaded within the `with` statement.

    A tied weight, such as an `lm_head` that reuses the embedding matrix, does not count as missing.
    Nor does a weight that matches `UNUSED_WEIGHT`.

    Raises:
        UspaceError: If weights are missing or have wrong shapes. The message ends with `remedy`.
    """
    missing: set[str] = set()
    mismatched: set[str] = set()

    def note_report(loading_info: Any) -> None:
        missing.update(loading_info.missing_keys)
        mismatched.update(name for name, *_shapes in loading_info.mismatched_keys)
        # transformers merges some stored weights into one tensor, such as the experts of a
        # mixture-of-experts layer. `conversion_errors` names the weights for which that failed,
        # and we report these as having wrong shapes too.
        mismatched.update(loading_info.conversion_errors)

    try:
        with _watch_load_reports(note_report), _watch_peft_warnings(note_missing=missing.update):
            yield
    except RuntimeError as error:
        # A wrong shape raises this error. For a model, `note_report` has already put the weights'
        # names in `mismatched`. For an adapter that peft loads, they are only in the error's text.
        mismatched.update(MISMATCHED_IN_ADAPTER.findall(str(error)))
        if not mismatched:  # The error has another cause.
            raise
        raise _mismatch_error(model_name, mismatched, remedy) from error
    if mismatched:  # With `ignore_mismatched_sizes=True`, transformers raises no error itself.
        raise _mismatch_error(model_name, mismatched, remedy)
    needed = [name for name in missing if not UNUSED_WEIGHT.search(name)]
    if needed:
        raise UspaceError(
            f"{model_name} has no weights for {_list_names(needed)}, which would be left random. "
            f"{remedy}"
        )


@contextmanager
def _watch_load_reports(note: Callable[[Any], None]) -> Iterator[None]:
    """Call `note` with the `LoadStateDictInfo` of each model or adapter that transformers loads."""
    # transformers calls this function after each load. We wrap it to see its argument.
    log_report = modeling_utils.log_state_dict_report

    def note_and_log(**arguments: Any) -> None:
        note(arguments["loading_info"])
        log_report(**arguments)

    with ExitStack() as patches:
        # Each module holds its own reference to the imported function, so both must be patched.
        for module in (modeling_utils, peft_integration):
            patches.enter_context(mock.patch.object(module, "log_state_dict_report", note_and_log))
        yield


@contextmanager
def _watch_peft_warnings(note_missing: Callable[[list[str]], None]) -> Iterator[None]:
    """Call `note_missing` with the names of the weights that peft finds missing from an adapter."""
    with warnings.catch_warnings():
        # Python would otherwise show the same warning only once, and a user's filter could hide it.
        warnings.filterwarnings("always", message=MISSING_FROM_ADAPTER.pattern)
        show_warning = warnings.showwarning

        def note_or_show(message: Warning | str, *args: Any, **options: Any) -> None:
            match = MISSING_FROM_ADAPTER.match(str(message))
            if match:
                # This turns the text "'a', 'b'" into the list ["a", "b"].
                note_missing(match["names"].replace("'", "").split(", "))
            else:
                show_warning(message, *args, **options)

        with mock.patch.object(warnings, "showwarning", note_or_show):
            yield


def _mismatch_error(model_name: str, names: Iterable[str], remedy: str) -> UspaceError:
    return UspaceError(
        f"The weights of {model_name} do not have the shapes that its config gives: "
        f"{_list_names(names)}. {remedy}"
    )


def _list_names(names: Iterable[str]) -> str:
    ordered = sorted(names)
    text = ", ".join(ordered[:MOST_NAMED])
    if len(ordered) > MOST_NAMED:
        text += f" and {len(ordered) - MOST_NAMED} more"
    return text
