"""`uspace check`: all that a run would detect and refuse, and with --run a trial of it."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lm_eval_uspace.cli.trial import trial_facts
from lm_eval_uspace.console import aligned, say
from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.item import Item, ItemSet
from lm_eval_uspace.data.tasks import Tasks
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.grading.grader import check_grading
from lm_eval_uspace.model.describe import basis_facts, memory_text
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.model.sampling import BUDGET_KEYS
from lm_eval_uspace.scores.baselines.scoring import whole_number
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.source import DEFAULT_MODEL, Request, Source, open_source, source_class
from lm_eval_uspace.store.settings import Setup

GROUP = [f"uspace_{name}" for name in PAPER_BENCHMARKS]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", help="a name on the hub, a folder, or a server's name for it"
    )
    parser.add_argument("--tasks", nargs="+", default=["uspace_demo"], help="default: uspace_demo")
    for flag in ("--model_args", "--gen_kwargs"):
        parser.add_argument(flag, default="", help="as for lm_eval")
    parser.add_argument("--metadata", type=json.loads, default={}, help="as for lm_eval")
    parser.add_argument("--system_instruction", help="as for lm_eval")
    parser.add_argument(
        "--model",
        dest="kind",
        choices=[f"uspace-{name}" for name in SOURCES],
        default="uspace-hf",
        help="as for lm_eval (default: uspace-hf)",
    )
    about = "also answer a few items; no run folder is kept"
    parser.add_argument("--run", action="store_true", help=about)
    about = "for --run, the items of each task (default: 8)"
    parser.add_argument(
        "--limit", type=partial(whole_number, 1), default=8, metavar="N", help=about
    )


def run(args: argparse.Namespace) -> int:
    known = Tasks(None, args.metadata)
    check_grading(known.grading)
    name, model_args = args.kind.removeprefix("uspace-"), parse_args(args.model_args)
    key = source_class(name).model_key
    model = args.model or (DEFAULT_MODEL if key == "pretrained" else None)
    source = open_source(name, **{key: model, **model_args})
    gen_kwargs = parse_args(args.gen_kwargs)
    problems: list[UspaceError] = []
    tasks = {}
    for name in (name for given in args.tasks for name in given.split(",")):
        for task in GROUP if name == "uspace" else [name]:
            with _noting(problems):
                tasks[task] = list(known.items(task).values()), known.item_set(task)
    items_of = {task: items for task, (items, _) in tasks.items()}
    setup = source.setup_for(items_of, gen_kwargs, args.system_instruction)
    say(f"Model\n{aligned(source.facts(setup))}")
    with _noting(problems):
        recorder = source.recorder
        if recorder and recorder.has_lens and not (maker := recorder.basis_maker).ready_made:
            words = {"words": maker.terms.used, "dropped_words": maker.terms.dropped}
            say(f"\nBasis\n{aligned(basis_facts({'lens': maker.recipe['source'], **words}))}")
    for task, (items, item_set) in tasks.items():
        with _noting(problems):
            _check_task(task, source, setup, items, item_set)
    if args.run and not problems:
        asked = any(key in gen_kwargs for key in BUDGET_KEYS) or "max_gen_toks" in model_args
        say(
            f"\nTrial\n{aligned(trial_facts(source, setup, tasks, args.limit, whole_budget=asked))}"
        )
    for problem in problems:
        print(f"\nuspace: error: {problem}", file=sys.stderr)
    if not problems:
        say("\nNo problem found.")
    return 1 if problems else 0


@contextmanager
def _noting(problems: list[UspaceError]) -> Iterator[None]:
    """So that one command shows every problem."""
    try:
        yield
    except UspaceError as problem:
        problems.append(problem)


def _check_task(
    task: str, source: Source, setup: Setup, items: list[Item], item_set: ItemSet
) -> None:
    source.check(setup, [Request(item, task, 0) for item in items])
    whose = "the paper's" if item_set.is_paper else "not the paper's"
    facts = {
        "items": f"{item_set.size} from {item_set.source}; {item_set.left_out} left out",
        "ids' SHA-256": f"{item_set.ids_sha256} ({whose})",
        "content SHA-256": item_set.content_sha256,
    }
    shown = f"Its first prompt, before the server's template:\n{items[0].prompt}"
    if source.recorder:
        prompter = source.recorder.prompter(setup)
        prompts = [prompter.encode(item) for item in items]
        longest = max(map(len, prompts))
        budget = max(setup.generation.budgets[item.kind] for item in items)
        facts["longest prompt"] = f"{longest} tokens, and a budget of {budget}"
        facts["memory"] = memory_text(prompter.spec, longest + budget)
        shown = f"Its first prompt, as the model gets it:\n{prompter.rules.decode(prompts[0])}"
    say(f"\n{task}\n{aligned(facts)}\n\n{shown}")
