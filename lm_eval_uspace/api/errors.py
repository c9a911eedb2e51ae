"""Reword error messages for the Python API, whose callers pass keywords instead of CLI flags."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from lm_eval_uspace.utils.errors import UspaceError

_PYTHON_WORDS_FOR_FLAGS = {
    # "--gen_kwargs max_gen_toks=N" becomes "max_gen_toks=N".
    r"--(gen_kwargs|model_args) (?=\w+=)": "",
    # These flags are replaced by a description. `ask` and `load_model` are API functions.
    "--gen_kwargs": "the keywords of ask",
    "--model_args": "the keywords of load_model",
    "--system_instruction": "the system message",
    # "--device" becomes "device".
    r"--(?=(device|batch_size|max_batch_size|seed)\b)": "",
    # "--model uspace-hf" becomes "the source uspace-hf".
    "--model uspace-": "the source uspace-",
}
"""Regular expressions and their replacements, applied in this order to an error's message."""


@contextmanager
def errors_in_python_terms() -> Iterator[None]:
    """Replace the CLI flags in a `UspaceError`'s message with their Python equivalents.

    The messages name flags because the Python API shares its validation code with the CLI. Apply
    this context manager to an API function as the decorator `@errors_in_python_terms()`.
    """
    try:
        yield
    except UspaceError as error:
        # Edit the error in place, so that it keeps its type and its traceback.
        message = error.args[0]
        for pattern, replacement in _PYTHON_WORDS_FOR_FLAGS.items():
            message = re.sub(pattern, replacement, message)
        error.args = (message,)
        raise
