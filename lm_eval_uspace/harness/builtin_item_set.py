"""Compute the hashes that tell the versions of a built-in task apart.

A task has another version if its data, prompts, few-shot examples, filters or metrics differ. The
model and `--limit` make no difference. Run folders store these hashes, so their inputs and the
order of the inputs must not change.

lm-eval calls a task's items and its few-shot examples *docs*.
"""

import hashlib
import inspect
import json
import random
import re
from collections.abc import Iterable
from dataclasses import is_dataclass
from typing import NamedTuple

from lm_eval.api.task import Task

from lm_eval_uspace.data.draw import ids_sha256
from lm_eval_uspace.data.item import BUILTIN_TASK_PREFIX, ItemSet
from lm_eval_uspace.utils.files import Json

IGNORED_CONFIG_KEYS = ("generation_kwargs", "metadata", "task_alias", "dataset_kwargs")
"""The parts of a task's config that are not hashed.

`generation_kwargs` is part of the run's fingerprint instead. The other three can affect the prompts
only through the task's docs, which are hashed.
"""
PROMPT_OPTIONS = ("system_instruction", "apply_chat_template", "fewshot_as_multiturn")
"""The options of lm-eval that change every prompt."""


class _TaskHashes(NamedTuple):
    """A task's hashes. A zero-shot task needs only `exact`."""

    exact: str
    """Covers the task's definition, and all that decides which few-shot examples each item gets."""
    across_subsets: str = ""
    """Shared by runs that differ only in their `--samples` and their number of processes.

    It is "" for a run without `--samples`, lm-eval's option for running a subset of the items.
    """
    across_seeds: str = ""
    """Shared by runs that differ only in their few-shot seed, `--samples` and number of processes.

    Every few-shot task has this hash.
    """


def identify_items(task: Task, request_build_options: Json) -> ItemSet:
    """Return the `ItemSet` that describes a built-in task by its name, size and hashes.

    Call this before the task builds its prompts, because drawing few-shot examples changes the
    random state that is hashed here.

    Args:
        task: The task.
        request_build_options: The keywords with which lm-eval calls `task.build_all_requests`.
    """
    n_shots = task.config.num_fewshot or 0
    definition = _task_definition(task, request_build_options)
    if n_shots:
        hashes = _few_shot_hashes(task, definition, request_build_options)
    else:
        hashes = _TaskHashes(exact=_hash_values(definition))

    size = len(task.eval_docs)
    item_ids = (str(index) for index in range(size))  # An item's id is its position in the task.
    return ItemSet(
        source=f"{BUILTIN_TASK_PREFIX}{task.task_name}, {n_shots}-shot",
        size=size,
        left_out=0,  # Every doc becomes an item.
        is_paper=False,  # Only our own tasks serve the paper's items.
        ids_sha256=ids_sha256(item_ids),
        content_sha256=hashes.exact,
        part_of=hashes.across_subsets,  # Lets a report merge the subsets into one cell.
        # "Unworded" here means without the few-shot examples that were drawn. This hash lets a
        # report treat runs with different few-shot seeds as one task.
        unworded_sha256=hashes.across_seeds,
    )


def _task_definition(task: Task, build_options: Json) -> list[object]:
    """Return the values that every hash covers: the config, the prompt options and the items."""
    config = {
        key: value for key, value in vars(task.config).items() if key not in IGNORED_CONFIG_KEYS
    }
    prompt_options = [build_options.get(name) for name in PROMPT_OPTIONS]
    return [config, prompt_options, _hash_values(task.eval_docs)]


def _few_shot_hashes(task: Task, definition: list[object], build_options: Json) -> _TaskHashes:
    """Return the hashes of a few-shot task.

    lm-eval draws the examples for item after item from one sequence of random numbers. An item's
    examples therefore depend on the few-shot seed, and on which items its process handled before.
    """
    # Keep both calls of `_hash_available_examples`. A task's own code may return different docs on
    # each call, so merging the calls could change the hashes that run folders have stored.
    across_seeds = _hash_values([*definition, _hash_available_examples(task)])

    seeded_state = _few_shot_rng(task).getstate()
    seeded_definition = [*definition, seeded_state, _hash_available_examples(task)]
    n_processes = build_options.get("world_size")
    item_subset = build_options.get("samples")
    return _TaskHashes(
        exact=_hash_values([*seeded_definition, n_processes, item_subset]),
        across_subsets=_hash_values(seeded_definition) if item_subset else "",
        across_seeds=across_seeds,
    )


def _hash_available_examples(task: Task) -> str:
    """Return a hash of all the docs from which the few-shot examples are drawn."""
    return _hash_values(task.fewshot_docs())


def _few_shot_rng(task: Task) -> random.Random:
    """Return the random number generator that draws the task's few-shot examples."""
    sampler = getattr(task, "sampler", None)  # Only lm-eval's `ConfigurableTask` has one.
    return sampler.rnd if sampler else task.fewshot_rnd


def _hash_values(values: Iterable[object]) -> str:
    """Return one SHA-256 of all the values. They are serialised one at a time, to save memory."""
    sha256 = hashlib.sha256()
    for value in values:
        sha256.update(json.dumps(value, default=_serialisable_stand_in).encode())
    return sha256.hexdigest()


def _serialisable_stand_in(value: object) -> object:
    """Replace a value that JSON cannot hold with one that is the same in every process.

    A dataclass instance becomes its fields, and a function or class its source code. Anything else
    becomes its `repr` without memory addresses, which differ between processes.
    """
    if is_dataclass(value) and not isinstance(value, type):  # An instance, not the class itself.
        return vars(value)
    try:
        return inspect.getsource(value)  # type: ignore[arg-type]
    except (OSError, TypeError):  # The value has no source code that can be found.
        return re.sub(" at 0x[0-9a-fA-F]+", "", repr(value))
