"""`uspace check`: all that a run would detect and refuse, and with --run a trial of it."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lm_eval_uspace.cli.run_flags import RunFlags, add_run_flags
from lm_eval_uspace.cli.trial import trial_facts
from lm_eval_uspace.data.tasks import TaskItems, check_metadata
from lm_eval_uspace.grading.grader import check_grading
from lm_eval_uspace.model.describe import basis_facts, memory_text
from lm_eval_uspace.model.sampling import BUDGET_KEYS
from lm_eval_uspace.scores.baselines.context import whole_number
from lm_eval_uspace.sources.source import Source, open_source, requests_for
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.console import aligned, print_safely
from lm_eval_uspace.utils.errors import UspaceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    about = "also answer a few items; no run folder is kept"
    parser.add_argument("--run", action="store_true", help=about)
    about = "for --run, the items of each task (default: 8)"
    parser.add_argument(
        "--limit", type=partial(whole_number, 1), default=8, metavar="N", help=about
    )


def run(args: argparse.Namespace) -> int:
    flags = RunFlags.of(args)
    check_metadata(flags.metadata)
    check_grading(flags.metadata.get("grading"))
    source = open_source(flags.source, **flags.model_args)
    problems: list[UspaceError] = []
    tasks = []
    for name in flags.tasks:
        with _noting(problems):
            tasks.append(TaskItems.load(name, flags.metadata))
    setup = source.setup_for(tasks, flags.gen_kwargs, flags.system)
    print_safely(f"Model\n{aligned(source.facts(setup))}")
    with _noting(problems):
        recorder = source.recorder
        if recorder and recorder.has_lens and not (maker := recorder.basis_maker).ready_made:
            words = {"words": maker.terms.used, "dropped_words": maker.terms.dropped}
            print_safely(
                f"\nBasis\n{aligned(basis_facts({'lens': maker.recipe['source'], **words}))}"
            )
    for task in tasks:
        with _noting(problems):
            _check_task(task, source, setup)
    if args.run and not problems:
        asked = any(key in flags.gen_kwargs | flags.model_args for key in BUDGET_KEYS)
        print_safely(
            f"\nTrial\n{aligned(trial_facts(source, setup, tasks, args.limit, whole_budget=asked))}"
        )
    for problem in problems:
        print(f"\nuspace: error: {problem}", file=sys.stderr)
    if not problems:
        print_safely("\nNo problem found.")
    return 1 if problems else 0


@contextmanager
def _noting(problems: list[UspaceError]) -> Iterator[None]:
    """So that one command shows every problem."""
    try:
        yield
    except UspaceError as problem:
        problems.append(problem)


def _check_task(task: TaskItems, source: Source, setup: Setup) -> None:
    source.check(setup, requests_for(task))
    items, item_set = task.items, task.item_set
    whose = "the paper's" if item_set.is_paper else "not the paper's"
    facts = {
        "items": f"{item_set.size} from {item_set.source}; {item_set.left_out} left out",
        "ids' SHA-256": f"{item_set.ids_sha256} ({whose})",
        "content SHA-256": item_set.content_sha256,
    }
    shown = f"Its first prompt, before the server's template:\n{items[0].prompt}"
    if source.recorder:
        prompt_encoder = source.recorder.prompt_encoder(setup)
        prompts = [prompt_encoder.encode(item) for item in items]
        longest = max(map(len, prompts))
        budget = max(setup.generation.budgets[item.kind] for item in items)
        facts["longest prompt"] = f"{longest} tokens, and a budget of {budget}"
        facts["memory"] = memory_text(prompt_encoder.spec, longest + budget)
        shown = (
            f"Its first prompt, as the model gets it:\n{prompt_encoder.rules.decode(prompts[0])}"
        )
    print_safely(f"\n{task.name}\n{aligned(facts)}\n\n{shown}")
