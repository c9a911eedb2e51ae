"""Identify the items of a built-in task by hashing everything that shapes its prompts.

The *full hash* keeps the answers to different versions of a task apart: other data, few-shot
examples, filters or metrics give another hash. It does not depend on the model or on `--limit`.
Run folders store all the hashes made here, so their inputs and the inputs' order must not change.
"""

import hashlib
import inspect
import json
import re
from collections.abc import Iterable
from dataclasses import is_dataclass

from lm_eval.api.task import Task

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, ItemSet
from lm_eval_uspace.utils.files import Json

IGNORED_CONFIG_KEYS = ("generation_kwargs", "metadata", "task_alias", "dataset_kwargs")
"""The parts of a task's config that are not hashed.

The generation settings are part of the run's fingerprint instead. The other keys affect the prompts
only through the task's data, if at all, and the data is hashed separately.
"""
PROMPT_OPTIONS = ("system_instruction", "apply_chat_template", "fewshot_as_multiturn")
"""The options of lm-eval that change every prompt."""


def identify_items(task: Task, request_build_options: Json) -> ItemSet:
    """Return the `ItemSet` of a built-in task: its size, a description and its hashes.

    Call this before the task builds its requests, because drawing few-shot examples changes the
    random state that is hashed here.

    Args:
        task: The task.
        request_build_options: The keywords with which lm-eval calls `task.build_all_requests`.
    """
    n_shots = task.config.num_fewshot or 0
    config = {
        key: value for key, value in vars(task.config).items() if key not in IGNORED_CONFIG_KEYS
    }
    prompt_options = [request_build_options.get(name) for name in PROMPT_OPTIONS]
    hashed_parts: list[object] = [config, prompt_options, _hash_values(task.eval_docs)]

    # One random generator draws the few-shot examples for item after item. An item's examples
    # therefore depend on the seed, on the number of processes (`world_size`), and on which items
    # lm-eval's `--samples` selects. The full hash of a few-shot task includes all three.
    hash_without_selection = ""
    hash_without_draw = ""
    if n_shots:
        # Runs of the same questions share this hash, whichever few-shot examples they drew.
        hash_without_draw = _hash_values([*hashed_parts, _hash_values(task.fewshot_docs())])
        # The generator is the `random.Random` of the task's sampler, or else the task's own. Its
        # state stands for the seed.
        sampler = getattr(task, "sampler", None)
        generator = sampler.rnd if sampler else task.fewshot_rnd
        hashed_parts += [generator.getstate(), _hash_values(task.fewshot_docs())]
        if request_build_options.get("samples"):
            # Runs that select different items with `--samples` share this hash, so a report can
            # join them with each other. It does not match a run without `--samples`.
            hash_without_selection = _hash_values(hashed_parts)
        hashed_parts += [
            request_build_options.get("world_size"),
            request_build_options.get("samples"),
        ]

    size = len(task.eval_docs)
    item_ids = (str(index) for index in range(size))  # An item's id is its position in the task.
    return ItemSet(
        source=f"{BUILTIN_TASK_PREFIX}{task.task_name}, {n_shots}-shot",
        size=size,
        left_out=0,  # We drop no rows from a built-in task.
        ids_sha256=ids_sha256(item_ids),
        content_sha256=_hash_values(hashed_parts),
        is_paper=False,  # These are not the items that the paper used.
        part_of=hash_without_selection,  # "" unless a few-shot task is run with `--samples`.
        # This field identifies the questions, whatever wording or few-shot examples surround them.
        unworded_sha256=hash_without_draw,
    )


def _hash_values(values: Iterable[object]) -> str:
    """Return the SHA-256 of the values as JSON, converting one at a time to save memory."""
    checksum = hashlib.sha256()
    for value in values:
        checksum.update(json.dumps(value, default=_to_stable_json).encode())
    return checksum.hexdigest()


def _to_stable_json(value: object) -> object:
    """Convert a value that JSON cannot hold into one that is the same in every process.

    A dataclass instance becomes its fields, and a function or class its source code. Anything else
    becomes its `repr` without memory addresses, which differ between processes.
    """
    if is_dataclass(value) and not isinstance(value, type):  # An instance, not the class itself.
        return vars(value)
    try:
        return inspect.getsource(value)  # type: ignore[arg-type]
    except (OSError, TypeError):  # It is no function or class, or its source cannot be found.
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
