"""Identify the items of a built-in task by hashing everything that shapes its prompts.

The hash keeps the answers to different versions of a task apart: other data, few-shot examples,
filters or metrics give another hash. It does not depend on the model or on `--limit`. The hashes
are stored in run folders, so what goes into them, and in which order, must not change.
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

The generation settings are part of the run's fingerprint instead. The others either change no
prompt, or change the data, which is hashed itself.
"""
PROMPT_OPTIONS = ("system_instruction", "apply_chat_template", "fewshot_as_multiturn")
"""The options of lm-eval that change every prompt."""


def identify_items(task: Task, request_build_options: Json) -> ItemSet:
    """Return the `ItemSet` of a built-in task: its size, a description and its hashes.

    Call this before the task builds its requests, because drawing few-shot examples changes the
    random state that is hashed here.

    Args:
        task: The task.
        build_options: The keywords with which lm-eval calls `task.build_all_requests`.
    """
    n_shots = task.config.num_fewshot or 0
    config = {
        key: value for key, value in vars(task.config).items() if key not in IGNORED_CONFIG_KEYS
    }
    prompt_options = [request_build_options.get(name) for name in PROMPT_OPTIONS]
    hashed_parts: list[object] = [config, prompt_options, _hash_values(task.eval_docs)]

    # A few-shot task gets two coarser hashes. A report uses them to recognise the same task under
    # other few-shot examples, which the full hash would treat as another task.
    hash_without_draw = ""  # The same for every seed that the examples are drawn with.
    hash_without_samples = ""  # The same whichever items `--samples` picks.
    if n_shots:
        hash_without_draw = _hash_values([*hashed_parts, _hash_values(task.fewshot_docs())])
        # The examples are drawn by the task's sampler if it has one, and else by the task itself.
        sampler = getattr(task, "sampler", None)
        generator = sampler.rnd if sampler else task.fewshot_rnd
        hashed_parts += [generator.getstate(), _hash_values(task.fewshot_docs())]
        if request_build_options.get("samples"):
            hash_without_samples = _hash_values(hashed_parts)
        # Examples are drawn item by item, so they also depend on which items a process has.
        hashed_parts += [
            request_build_options.get("world_size"),
            request_build_options.get("samples"),
        ]

    size = len(task.eval_docs)
    # `left_out` counts rows that were dropped for lacking a question or gold, and we drop none. An
    # item's id is its index.
    return ItemSet(
        source=f"{BUILTIN_TASK_PREFIX}{task.task_name}, {n_shots}-shot",
        size=size,
        left_out=0,
        ids_sha256=ids_sha256(str(index) for index in range(size)),
        content_sha256=_hash_values(hashed_parts),
        is_paper=False,
        part_of=hash_without_samples,  # Cells with the same value are parts of one evaluation.
        unworded_sha256=hash_without_draw,  # Cells with the same value have the same questions.
    )


def _hash_values(values: Iterable[object]) -> str:
    """Return the SHA-256 of the values as JSON. They are read one by one, to save memory."""
    checksum = hashlib.sha256()
    for value in values:
        checksum.update(json.dumps(value, default=_to_stable_json).encode())
    return checksum.hexdigest()


def _to_stable_json(value: object) -> object:
    """Convert a value that JSON cannot hold into one that is the same in every process.

    A dataclass gives its fields, and a function or class gives its source code. Anything else
    gives its `repr` without memory addresses, which differ between processes.
    """
    if is_dataclass(value) and not isinstance(value, type):
        return vars(value)
    try:
        return inspect.getsource(value)  # type: ignore[arg-type]
    except (OSError, TypeError):
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
