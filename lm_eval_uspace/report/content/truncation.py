"""Warn about truncated answers, and write the `lm_eval` command that continues them.

The command is rebuilt from the run's manifest and settings, with twice the token budget. Where that
is not possible, the warning only says what to change.
"""

import json
import re
import shlex

from lm_eval_uspace.analysis.cell import ScoredCell
from lm_eval_uspace.analysis.numbers.scopes import Scope
from lm_eval_uspace.analysis.table import RunFacts
from lm_eval_uspace.grading.rules import DEFAULT_RULE
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and, percent

# If at least this share is truncated, leaving those answers out can move a metric by 0.01 or more.
MANY_TRUNCATED = 0.05
# The sources that can continue a truncated answer from its last token. "hf" is our engine.
_CONTINUING_SOURCES = ("hf", "vllm")
# The run's model arguments that the new command leaves out.
_DROPPED_MODEL_ARGS = (
    "max_gen_toks",  # The new budget is passed in `--gen_kwargs`.
    "reread",  # This option would replay the finished answers, which is not needed.
    "seed",  # The seed is passed as `--seed`.
)
# Text that is safe as the value in key=value, such as "Qwen/Qwen3-8B", "cuda:0" or "</think>".
# The first character is restricted so that lm-eval cannot read the text as a number, such as "-1".
_PLAIN_VALUE = re.compile(r"[A-Za-z/<][\w./<>:@|-]*")
# lm-eval would read these as a boolean, None or a number.
_SPECIAL_VALUES = ("true", "false", "none", "nan", "inf")


def truncation_warning(
    scope: Scope, *, with_remedy: bool, changes_a_verdict: bool
) -> tuple[list[str], list[str]]:
    """Warn if many answers are truncated, or if counting them changes a comparison's verdict.

    Each cell is tested separately, and the warning counts only the affected cells' answers.

    Args:
        scope: The cells to warn about.
        with_remedy: Whether to say how to complete the answers.
        changes_a_verdict: Whether a comparison of two scores comes out differently once the
            truncated answers are counted. If so, a single truncated answer causes a warning.

    Returns:
        A list with the warning, and a list of shell commands. Either can be empty.
    """
    min_share = 0 if changes_a_verdict else MANY_TRUNCATED
    affected = []
    for cell in scope.cells:
        n_truncated = cell.truncated.sum()
        if n_truncated > 0 and n_truncated >= min_share * len(cell.ids):
            affected.append(cell)
    if not affected:
        return [], []
    count = sum(int(cell.truncated.sum()) for cell in affected)
    total = sum(len(cell.ids) for cell in affected)
    tasks = join_with_and(dict.fromkeys(cell.task for cell in affected))
    warning = (
        f"{count:,} of {total:,} answers on {tasks} ({percent(count / total)}%) hit the "
        "token budget and are left out. They tend to be the hard ones, so the results depend on "
        "the budget."
    )
    if not with_remedy:
        return [warning], []
    # Only a cell from a run folder can be continued. `run_facts` is what that folder records.
    commands = [
        _continue_command(cell, run_facts)
        for cell, run_facts in scope.table.run_folder_cells(affected)
        if run_facts.run.settings.source in _CONTINUING_SOURCES
    ]
    if not commands:
        warning += " Generate them again under a larger budget, such as max_gen_toks=N."
        return [warning], []
    if "" in commands:  # At least one command could not be rebuilt.
        warning += " To continue them, repeat your lm_eval command with a larger max_gen_toks."
        return [warning], []
    warning += " The command below continues them from their last token."
    return [warning], list(dict.fromkeys(commands))


def _continue_command(cell: ScoredCell, run_facts: RunFacts) -> str:
    """Return the run's command with twice the budget, or "" if the command cannot be rebuilt."""
    manifest = run_facts.run.manifest
    stored_cell = run_facts.cell  # The same cell as it is stored in the run folder.
    # A shell command cannot load the model if its arguments were not recorded, or if the user
    # passed an already loaded model from Python (`in_memory`).
    if "model_args" not in manifest or manifest["provenance"].get("in_memory"):
        return ""
    # A built-in task may have been run with lm-eval flags that the run folder does not record.
    if stored_cell.items.is_builtin:
        return ""
    settings = run_facts.run.settings.to_json()
    source = run_facts.run.settings.source
    # A vLLM run's manifest has further arguments under "vllm_args". An "hf" run has none.
    source_args = manifest.get(f"{source}_args") or {}
    model_args = manifest["model_args"] | source_args
    for name in _DROPPED_MODEL_ARGS:
        model_args.pop(name, None)
    model_args["run_dir"] = str(run_facts.run.path.resolve().parent)
    old_budget = int(cell.length.max())  # A truncated answer is as long as the budget.
    gen_kwargs = _gen_kwargs(settings["generation"], budget=2 * old_budget)

    flags = {
        "--model": f"uspace-{source}",
        "--model_args": _format_arguments(model_args),
        "--tasks": stored_cell.task,
        "--seed": cell.seed,  # Already a string, such as "1234".
        "--gen_kwargs": _format_arguments(gen_kwargs),
        # The user may not have passed this flag, since some models, such as Magistral, have a
        # default instruction. Passing that default explicitly gives the same run.
        "--system_instruction": settings["prompt"]["system"],
    }
    metadata = _metadata(run_facts)
    if metadata:
        flags["--metadata"] = json.dumps(metadata)
    # The new command has no `shard` argument, so it asks the items of all shards, including shards
    # whose folders the report was not given.
    n_items_in_all_shards = cell.n_asked + cell.info.n_in_other_shards
    n_items_in_task = stored_cell.items.size
    if n_items_in_all_shards < n_items_in_task:
        flags["--limit"] = str(n_items_in_all_shards)

    words = ["lm_eval"]
    for flag, value in flags.items():
        if value:  # For example, a run may have no system instruction.
            words += [flag, value]
    command = shlex.join(words)
    # A line break or a control character would not survive being printed and pasted.
    return command if command.isprintable() else ""


def _gen_kwargs(generation: Json, budget: int) -> Json:
    """Return the `--gen_kwargs` that repeat a run's generation settings under a new budget."""
    gen_kwargs = {"max_gen_toks": budget, "temperature": generation["temperature"]}
    if generation["temperature"]:  # Temperature 0 is greedy, and ignores `top_p` and `top_k`.
        gen_kwargs["top_p"] = generation["top_p"]
        gen_kwargs["top_k"] = generation["top_k"]
    if "think_budget" in generation:
        gen_kwargs["think_budget"] = generation["think_budget"]
    # The run records a list of stop strings for each kind of question. `until` sets the same list
    # for all kinds, so lists that differ cannot have come from `until`.
    first_list, *other_lists = generation["stop_strings"].values()
    if first_list and all(other == first_list for other in other_lists):
        gen_kwargs["until"] = first_list
    return gen_kwargs


def _metadata(run_facts: RunFacts) -> Json:
    """Return the `--metadata` of the latest command that added answers to the cell.

    The cell's grading rule is added if it differs from the default.
    """
    metadata = dict(run_facts.cell.last_run()["metadata"] or {})
    if run_facts.cell.grading != DEFAULT_RULE:
        metadata["grading"] = run_facts.cell.grading
    return metadata


def _format_arguments(arguments: Json) -> str:
    """Write arguments as "a=1,b=2" if lm-eval reads that back unchanged, and otherwise as JSON."""
    if all(_is_plain(value) for value in arguments.values()):
        return ",".join(f"{key}={value}" for key, value in arguments.items())
    return json.dumps(arguments)


def _is_plain(value: object) -> bool:
    """Return whether lm-eval reads a value back unchanged from the form key=value."""
    if isinstance(value, str):
        return bool(_PLAIN_VALUE.fullmatch(value)) and value.lower() not in _SPECIAL_VALUES
    return isinstance(value, int | float)
