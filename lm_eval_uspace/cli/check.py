"""`uspace check`: show what a run would use and find its problems, before it is started.

The command takes the run's `lm_eval` flags, and prints facts about the model, its basis and each
task, without loading the weights. With `--run`, it also makes a *trial*: the model answers a few
items, from which the run's time is estimated.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from lm_eval_uspace.cli.run_flags import RunFlags, add_run_flags
from lm_eval_uspace.cli.trial import trial_facts
from lm_eval_uspace.data.prompts import chat_messages
from lm_eval_uspace.data.tasks import TaskItems, check_metadata
from lm_eval_uspace.grading.grader import check_grading
from lm_eval_uspace.model.describe import describe_basis, describe_memory
from lm_eval_uspace.model.sampling import BUDGET_KEYS
from lm_eval_uspace.scores.baselines.context import parse_whole_number
from lm_eval_uspace.sources.source import Source, open_source, requests_to_check
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.console import format_facts, print_safely
from lm_eval_uspace.utils.errors import UspaceError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's flags."""
    add_run_flags(parser)
    parser.add_argument(
        "--run", action="store_true", help="also answer a few items; no run folder is kept"
    )
    parser.add_argument(
        "--limit",
        type=partial(parse_whole_number, 1),  # 1 is the smallest allowed value.
        default=8,
        metavar="N",
        help="how many items of each task --run answers (default: 8)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the facts and then the problems. Return 1 if there is a problem, and otherwise 0.

    Problems with the tasks or the basis are collected, so that one command shows them all. An error
    in the flags or in the model's setup is raised at once, since the other checks depend on those.
    """
    flags = RunFlags.from_args(args)
    check_metadata(flags.metadata)
    check_grading(flags.metadata.get("grading"))
    source = open_source(flags.source, **flags.model_args)

    problems: list[UspaceError] = []
    tasks = []
    for name in flags.tasks:
        with _collect_error(problems):
            tasks.append(TaskItems.load(name, flags.metadata))
    setup = source.setup_for(tasks, flags.gen_kwargs, flags.system)
    print_safely(f"Model\n{format_facts(source.facts(setup))}")
    with _collect_error(problems):
        _describe_basis(source)
    for task in tasks:
        with _collect_error(problems):
            _check_task(task, source, setup)

    if problems:
        for problem in problems:
            print(f"\nuspace: error: {problem}", file=sys.stderr)
        return 1
    if args.run:
        # To be quick, a trial shortens the default budget. It keeps a budget that the user set.
        user_set_budget = any(
            key in flags.gen_kwargs or key in flags.model_args for key in BUDGET_KEYS
        )
        facts = trial_facts(source, setup, tasks, args.limit, whole_budget=user_set_budget)
        print_safely(f"\nTrial\n{format_facts(facts)}")
    print_safely("\nNo problem found.")
    return 0


@contextmanager
def _collect_error(problems: list[UspaceError]) -> Iterator[None]:
    """Catch a `UspaceError` in the `with` block, and append it to `problems`."""
    try:
        yield
    except UspaceError as problem:
        problems.append(problem)


def _describe_basis(source: Source) -> None:
    """If the run has to make a basis, print how it would be made and from which words."""
    # A run has a basis only if it loads the model's weights itself, and does not set `lens=off`.
    if not isinstance(source, WeightsSource) or not source.recorder.has_lens:
        return
    maker = source.recorder.basis_maker
    if maker.ready_made_basis:  # The user gave a file with a finished basis.
        return
    anchors_and_poles = maker.terms
    description = {
        "lens": maker.recipe["source"],  # "published" for a published lens, and otherwise "fit".
        "words": anchors_and_poles.used_words,
        "dropped_words": anchors_and_poles.dropped_words,
    }
    print_safely(f"\nBasis\n{format_facts(describe_basis(description))}")


def _check_task(task: TaskItems, source: Source, setup: Setup) -> None:
    """Check that the source accepts a task's prompts, then print its facts and first prompt."""
    source.check(setup, requests_to_check(task))
    # `item_set` summarises the task's items. `left_out` counts the dataset's rows that lack a
    # question or a gold, and `is_paper` says whether the items are exactly those of the paper.
    item_set = task.item_set
    paper_note = "the paper's" if item_set.is_paper else "not the paper's"
    facts = {
        "items": f"{item_set.size} from {item_set.source}; {item_set.left_out} left out",
        "ids' SHA-256": f"{item_set.ids_sha256} ({paper_note})",
        "content SHA-256": item_set.content_sha256,
    }
    if isinstance(source, WeightsSource):
        encoder = source.recorder.prompt_encoder(setup)
        prompts = [encoder.encode(item) for item in task.items]
        longest = max(len(token_ids) for token_ids in prompts)
        largest_budget = max(setup.generation.budgets[item.kind] for item in task.items)
        facts["longest prompt"] = f"{longest} tokens, and a budget of {largest_budget}"
        model_spec = encoder.spec
        facts["memory"] = describe_memory(model_spec, longest + largest_budget)
        first_prompt = model_spec.tokenizer.decode(
            list(prompts[0]), skip_special_tokens=False, clean_up_tokenization_spaces=False
        )
        example = f"Its first prompt, as the model gets it:\n{first_prompt}"
    else:
        example = f"Its first prompt, before the server's template:\n{_as_sent(task, setup)}"
    print_safely(f"\n{task.name}\n{format_facts(facts)}\n\n{example}")


def _as_sent(task: TaskItems, setup: Setup) -> str:
    """Return the messages that a server would receive for a task's first item, as one text.

    If there are several messages, each is headed by its role, such as "[system]".
    """
    item = task.items[0]
    # `item.messages` is empty unless the item is a conversation of several messages.
    turns = item.messages or [item.prompt]
    messages = chat_messages(setup.system, turns)  # A plain string becomes a user message.
    if len(messages) == 1:
        return item.prompt  # This is the text of the only message.
    return "\n".join(f"[{message['role']}]\n{message['content']}" for message in messages)
