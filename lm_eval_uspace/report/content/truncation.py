"""What to say of truncated answers, and the command that continues them."""

import json
import re
import shlex

from lm_eval_uspace.analysis.scored import RunFacts, ScoredCell
from lm_eval_uspace.grading.rules import DEFAULT_RULE
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import join_with_and, percent

# From this share on, leaving the truncated answers out can move a figure by a point or more.
MANY_TRUNCATED = 0.05
CONTINUING = ("hf", "vllm")
"""The sources that can go on from a truncated answer's last token."""


def truncation(
    cells: list[ScoredCell], *, remedy: bool, matters: bool
) -> tuple[list[str], list[str]]:
    """What to say, and the commands to show, if truncated answers are many or turn a verdict."""
    counts = {cell: int(cell.truncated.sum()) for cell in cells}
    least = 0 if matters else MANY_TRUNCATED
    bad = [cell for cell in cells if counts[cell] >= max(1, least * len(cell.ids))]
    if not bad:
        return [], []
    count, total = sum(counts[cell] for cell in bad), sum(len(cell.ids) for cell in bad)
    tasks = join_with_and(dict.fromkeys(cell.task for cell in bad))
    sentence = (
        f"{count:,} of {total:,} answers on {tasks} ({percent(count / total)}%) hit the "
        "token budget and are left out. They tend to be the hard ones, so the figures depend on "
        "the budget."
    )
    ours = [cell for cell in bad if cell.facts and cell.facts.run.settings.source in CONTINUING]
    commands = [_command(cell, cell.facts) for cell in ours if cell.facts and remedy]
    if commands and all(commands):
        sentence += " The command below continues them from their last token."
    elif commands:
        sentence += " Run it again with a larger max_gen_toks, which continues them."
    elif remedy:
        sentence += " Generate them again under a larger budget, such as max_gen_toks=N."
    return [sentence], list(dict.fromkeys(commands)) if all(commands) else []


def _command(cell: ScoredCell, facts: RunFacts) -> str:
    """The run's own command with twice the budget, or "" if it cannot be written down."""
    manifest, settings = facts.run.manifest, facts.run.settings.to_json()
    if "model_args" not in manifest or manifest["provenance"].get("in_memory"):
        return ""
    if facts.cell.items.is_builtin:  # Its command has flags that the folder does not know.
        return ""
    engine, generation = settings["engine"]["name"], settings["generation"]
    model_args = manifest["model_args"] | (manifest.get(f"{engine}_args") or {})
    model_args = {
        k: v for k, v in model_args.items() if k not in ("max_gen_toks", "reread", "seed")
    }
    asked = {"max_gen_toks": 2 * int(cell.length.max()), "temperature": generation["temperature"]}
    if generation["temperature"]:
        asked |= {name: generation[name] for name in ("top_p", "top_k")}
    if "think_budget" in generation:
        asked["think_budget"] = generation["think_budget"]
    first, *others = generation["stop_strings"].values()
    if first and all(first == other for other in others):
        asked["until"] = first
    flags = {
        "--model": f"uspace-{engine}",
        "--model_args": _assignments(
            {**model_args, "run_dir": str(facts.run.path.resolve().parent)}
        ),
        "--tasks": facts.cell.task,
        "--seed": cell.seed,
        "--gen_kwargs": _assignments(asked),
        "--system_instruction": settings["prompt"]["format"] != "magistral"
        and settings["prompt"]["system"],
        "--metadata": (metadata := _metadata(facts)) and json.dumps(metadata),
        "--limit": (n := cell.n_asked + cell.of_other_shards) < facts.cell.items.size and str(n),
    }
    command = shlex.join(["lm_eval", *(part for pair in flags.items() if pair[1] for part in pair)])
    return command if command.isprintable() else ""


def _metadata(facts: RunFacts) -> Json:
    chosen, rule = facts.cell.last_run()["metadata"] or {}, facts.cell.grading
    return chosen if rule == DEFAULT_RULE else {**chosen, "grading": rule}


def _assignments(values: Json) -> str:
    """As key=value where lm-eval reads that back the same, and otherwise as JSON."""
    texts = [value for value in values.values() if not isinstance(value, int | float)]
    plain = all(
        isinstance(text, str)
        and re.fullmatch(r"[A-Za-z/<][\w./<>:@|-]*", text)
        and text.lower() not in ("true", "false", "none", "nan", "inf")
        for text in texts
    )
    return (
        ",".join(f"{key}={value}" for key, value in values.items()) if plain else json.dumps(values)
    )
