"""`UspaceLM`, the lm-eval model that gets its answers from one of our sources.

lm-eval passes each request to the model's method that is named like the request's type. Our own
tasks use the type `record_traces`. A built-in task can be *recorded*, which means that its answers
are stored in run folders too. We then change the type of its requests to `record_builtin`. Both
methods generate only the answers that are not stored yet.

This class is all that a chat server needs (`--model uspace-api`), and it does not import torch.
Its subclasses in local_model.py add what only local weights can do.
"""

import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_uspace.data.draw import sample_seed
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader, check_grading, open_cell
from lm_eval_uspace.harness.builtin_evaluation import evaluate_recording
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording, RecordedSample
from lm_eval_uspace.harness.plain_results import make_results_plain
from lm_eval_uspace.harness.request import HarnessAnswer, HarnessRequest, recording_models
from lm_eval_uspace.harness.sharding import sharded
from lm_eval_uspace.harness.task import UspaceTask
from lm_eval_uspace.harness.terminal import AnsweredCell, print_summary_after_table
from lm_eval_uspace.model.sampling import BUDGET_KEYS, SAMPLING_KEYS
from lm_eval_uspace.scores.baselines.user_score import store_user_scores
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import open_source, requests_to_check
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import RunSettings, Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import enable_log_output, format_facts
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.redaction import without_secrets

logger = logging.getLogger(__name__)

LM_EVAL_BUDGET = 256
"""lm-eval's budget for a built-in task that does not set one."""
SUPPORTED_SETTINGS = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")
"""The generation settings that a built-in task may have when it runs on a server."""
_NEEDS_HOOK = (
    "works only within lm-eval's own evaluate or simple_evaluate, with our hook in place. Call "
    "lm_eval_uspace.register() before you import those."
)
"""The end of an error message. The hook makes lm-eval call `UspaceLM.around_evaluation`."""


class UspaceLM(LM):
    """An lm-eval model that runs our tasks, and records built-in tasks that generate answers.

    The arguments come from `--model_args`.

    Args:
        run_dir: The folder that holds the run folders.
        record: Whether to record built-in tasks too. It is ignored if `always_records` is True.
        shard: "I/N", to answer only one of N shares of each task's items.
        **source_args: All other arguments, which go to the source.
    """

    source_name: str
    """The source's name in `SOURCES`, such as "api". Each subclass sets it."""
    always_records = True
    """Whether built-in tasks are recorded even with `record=False`.

    A server can run them in no other way. Subclasses with local weights can set this to False.
    """

    def __init__(
        self,
        run_dir: str = "./uspace_runs",
        record: bool = False,
        shard: str | None = None,
        **source_args: Any,
    ) -> None:
        super().__init__()
        if not isinstance(record, bool):
            raise UspaceError(f"record={record} is not valid: give True or False.")
        self.record = record or self.always_records
        self.shard = Shard.parse(shard)
        enable_log_output()
        self.source = open_source(self.source_name, **source_args)
        self.run_dir = Path(str(run_dir)).expanduser()
        self.source.set_runs_folder(self.run_dir)
        self.runs: dict[Path, Run] = {}
        """The runs that the current evaluation has opened, by folder."""

        self._model_args = {**source_args, "run_dir": run_dir}
        """The model's arguments, kept so that `get_model_info` can report them without secrets."""
        if shard:
            self._model_args["shard"] = shard
        self._total_items: dict[str, int] = {}
        """Each task's number of items in all shards together. Empty unless `shard` is given."""
        self._answered: list[AnsweredCell] = []
        """The cells and items of the current evaluation, for the summary printed at its end."""
        self._has_named_template = False
        """Whether `--apply_chat_template` was given a template's name."""
        self._is_recording = False
        """Whether an evaluation that records built-in tasks is under way."""

        # Our tasks check this global set to make sure that lm-eval is using one of our models.
        recording_models.add(self)
        # `accelerate launch` and `torchrun` set WORLD_SIZE to the number of their processes.
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if self.shard:
                raise UspaceError(
                    "shard cannot be used with several processes. Drop shard, or run plain "
                    "lm_eval without accelerate or torchrun."
                )
            self.join_other_processes()

    def join_other_processes(self) -> None:
        """Connect to the other processes. Only subclasses with local weights support this."""
        raise UspaceError("One process is enough for a server. Raise num_concurrent instead.")

    # Our own tasks

    def record_traces(self, requests: list[HarnessRequest]) -> list[HarnessAnswer]:
        """Answer the requests of our own tasks, in their order.

        Tasks with the same settings share a run folder, and are generated together.
        """
        if self._has_named_template:
            raise UspaceError(
                "The uspace tasks do not support --apply_chat_template NAME. Drop the name, and "
                "give chat_template_args: {chat_template: NAME} in a profile."
            )
        # While recording, `evaluate_recording` has already checked the grading rule. That rule may
        # be a metric of a built-in task in the same evaluation, which this check would reject.
        if not self._is_recording:
            for grading in {request.task.grading for request in requests}:
                check_grading(grading)
        self.source.refresh()  # The model may have been trained since the last evaluation.
        answers: dict[tuple[str, str], HarnessAnswer] = {}
        by_settings = group_by(
            requests, lambda request: digest([request.gen_kwargs, request.system])
        )
        for request_group in by_settings.values():
            answers.update(self._answer_together(request_group))
        return [answers[request.task_name, request.item.id] for request in requests]

    def _answer_together(
        self, requests: list[HarnessRequest]
    ) -> dict[tuple[str, str], HarnessAnswer]:
        """Answer requests that have the same settings. Return the answers by task and item id."""
        tasks = []
        for task_requests in group_by(requests, lambda request: request.task_name).values():
            # With `--limit`, only some of the task's items are requested.
            requested_items = [request.item for request in task_requests]
            tasks.append(replace(task_requests[0].task, items=requested_items))
        setup = self.source.setup_for(tasks, requests[0].gen_kwargs, requests[0].system)
        cells = self._fill_cells(setup, [(task, self.seed) for task in tasks])

        run = cells[0].run  # The cells all belong to the same run.
        store = VerdictStore([run])
        answers = {}
        for task, cell in zip(tasks, cells, strict=True):
            grader = Grader([cell], store, task.grading)
            for item in task.items:
                answers[task.name, item.id] = HarnessAnswer.from_cell(cell, item.id, grader)
        return answers

    # Built-in tasks

    def around_evaluation(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        """Run an evaluation, with its tasks sharded and recorded if the arguments ask for that.

        lm-eval shows a model only requests, never tasks. So our package installs a start-up hook:
        a wrapper around lm-eval's `evaluate` that calls this method.

        Args:
            evaluate: Runs lm-eval's real `evaluate`. With several processes, it returns the results
                in the first process, and None in the others.
            task_dict: lm-eval's loaded tasks. Its entry "tasks" maps their names to the tasks.
        """
        self._answered = []
        with ExitStack() as stack:
            if self.shard:
                for task in task_dict.get("tasks", {}).values():
                    if not self.record and not isinstance(task, UspaceTask):
                        raise UspaceError(
                            f"The shards of {task.task_name} can be merged only if their answers "
                            "are stored. Add record=True to --model_args."
                        )
                    stack.enter_context(sharded(task, self.shard, self._total_items))
            results = self._evaluate_recording(evaluate, task_dict) if self.record else evaluate()
        if results:
            tasks = task_dict.get("tasks", {})
            our_task_names = [name for name in tasks if isinstance(tasks[name], UspaceTask)]
            # Convert the results to plain values that trackers such as Weights & Biases can log.
            make_results_plain(results, our_task_names)
        return results

    def _evaluate_recording(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        """Run the evaluation with built-in tasks recorded, and keep secrets out of its results."""
        self.source.refresh()  # The model may have been trained since the last evaluation.
        self._is_recording = True
        try:
            results = evaluate_recording(
                evaluate,
                task_dict,
                check_settings=self.check_builtin_settings,
                gather=self.gather_object,
            )
        finally:
            self._is_recording = False
        if results:
            # lm-eval copies the model's arguments, with any secrets, into each task's metadata.
            for config in results.get("configs", {}).values():
                if config.get("metadata"):
                    config["metadata"] = without_secrets(config["metadata"])
        return results

    def record_builtin(self, requests: list[Instance]) -> list[object]:
        """Answer the requests of recorded built-in tasks, and return the responses in their order.

        lm-eval lists all requests of one task before those of the next. Tasks with the same
        settings share a run folder, and are generated together.
        """
        # `BuiltinTaskRecording` wraps one task, and attaches itself to each of the task's requests
        # as the attribute `recording`. List each task once, in order.
        tasks: list[BuiltinTaskRecording] = list(
            dict.fromkeys(request.recording for request in requests)
        )
        generating_tasks = [task for task in tasks if task.generates_answers]
        setup_by_task = {task: self.builtin_setup(task) for task in generating_tasks}
        # A `Setup` is not hashable, so the tasks are grouped by its `repr`.
        tasks_by_setup = group_by(generating_tasks, lambda task: repr(setup_by_task[task]))
        for task_group in tasks_by_setup.values():
            shared_setup = setup_by_task[task_group[0]]
            self._record_samples(shared_setup, task_group)

        responses: list[object] = []
        for task in tasks:
            if task.generates_answers:
                responses += task.answers_in_request_order()
            else:  # A multiple-choice task, which asks for the log-likelihood of each option.
                responses += self.rank_options(task)
        return responses

    def _record_samples(self, setup: Setup, tasks: Sequence[BuiltinTaskRecording]) -> None:
        """Answer built-in tasks under one setup, and append the answers to each task's `samples`.

        A task asks for `repeats` answers to each item. Its `samples` get one entry for each repeat.
        """
        seeded_tasks = []
        for task in tasks:
            items = task.task_items()
            # A cell holds one answer for each item, so each repeat needs its own cell and seed.
            seeded_tasks += [(items, sample_seed(self.seed, n)) for n in range(task.repeats)]
        cells_by_task = group_by(self._fill_cells(setup, seeded_tasks), lambda cell: cell.task)
        for task in tasks:
            item_ids = task.requests.keys()
            for cell in cells_by_task[task.name]:
                answers = {item_id: cell.read(item_id).answer for item_id in item_ids}
                task.samples.append(RecordedSample(cell, answers))

    def builtin_setup(self, task: BuiltinTaskRecording) -> Setup:
        """Return the setup that follows a built-in task's generation settings."""
        _prompt, gen_kwargs = task.first_request.args
        # `source.budget` is the model argument `max_gen_toks`, or None. It applies only if the task
        # sets no budget.
        settings = normalize_gen_kwargs(gen_kwargs, self.source.budget or LM_EVAL_BUDGET)
        # `until` lists the stop strings. Drop any empty one, which would match every text.
        settings["until"] = [stop_string for stop_string in settings["until"] if stop_string]
        if not settings["do_sample"]:  # Greedy decoding does not use settings such as `top_p`.
            settings = {key: value for key, value in settings.items() if key not in SAMPLING_KEYS}
        # With `--apply_chat_template`, each prompt is a list of chat messages in JSON (the form
        # "messages"). Otherwise it is plain text that the task wrote (the form "task").
        is_chat = task.request_build_options.get("apply_chat_template")
        return replace(self.source.setup(settings), form="messages" if is_chat else "task")

    def check_builtin_settings(self, gen_kwargs: Json) -> str | None:
        """Raise an error if a built-in task has a generation setting that a server is not sent.

        Returns:
            None, which means that the task can be recorded. A subclass that can also run tasks
            unrecorded may instead return the reason why this one must run that way.
        """
        settings = normalize_gen_kwargs(gen_kwargs, LM_EVAL_BUDGET)
        unsupported = set(settings) - set(SUPPORTED_SETTINGS)
        if unsupported:
            first_unsupported = min(unsupported)
            raise UspaceError(
                f"A task cannot run on uspace-{self.source_name}: its generation setting "
                f"{first_unsupported} is not sent to a server. Use uspace-hf for it."
            )
        return None

    def rank_options(self, task: BuiltinTaskRecording) -> list[Any]:
        """Answer a multiple-choice task. Only subclasses with local weights support this."""
        return self._refuse_requests(task)

    def _refuse_requests(self, _requests: Any) -> list[Any]:
        """Raise the error for requests that only a model with local weights can answer."""
        # If the hook is missing, requests keep their type `generate_until`, so even a task that a
        # server can run ends up here. Report that cause first.
        self._require_hook()
        raise UspaceError(
            "A chat server gives one generated answer to an item, and no likelihood of a given "
            "text. Run this task with uspace-hf, or choose its generative version."
        )

    # lm-eval requires these three methods of every model. Subclasses with local weights override
    # them.
    loglikelihood = _refuse_requests
    loglikelihood_rolling = _refuse_requests
    generate_until = _refuse_requests

    def _require_hook(self) -> None:
        """Raise if built-in tasks should be recorded, but `around_evaluation` was not called."""
        if self.record and not self._is_recording:
            raise UspaceError(f"record=True {_NEEDS_HOOK}")

    # Other methods that lm-eval calls

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
        """Return the chat messages as JSON, since the server applies the real template.

        `add_generation_prompt` is ignored. lm-eval sets it to False if a task supplies the start of
        the answer (`gen_prefix`). The last message then has the role "assistant", which is enough
        to tell the source that the server must continue that message.
        """
        return json.dumps(chat_history, ensure_ascii=False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the template for lm-eval's records: an empty one, as the server's is unknown.

        The argument is the value of `--apply_chat_template`. This method also remembers whether it
        is a template's name, because `record_traces` refuses to run with one.
        """
        self._has_named_template = isinstance(chat_template, str)
        return ""

    @property
    def tokenizer_name(self) -> str:
        """The name that lm-eval puts in the keys of its cache of requests."""
        return f"uspace-{self.source_name}"

    def get_model_info(self) -> Json:
        """Close the evaluation, and return the facts about its runs for results.json.

        This is lm-eval's last call to the model, made once the results are in.
        """
        print_summary_after_table([path.resolve() for path in self.runs], self._answered)
        run_records = [
            {"folder": str(path.resolve()), **run.settings.to_json()}
            for path, run in self.runs.items()
        ]
        self.runs = {}  # Each evaluation reports only the runs that it has opened.
        info: Json = {"uspace_runs": run_records}
        # `without_secrets` changes only `extra_body`, the extra fields that are sent to a server.
        redacted_args = without_secrets(self._model_args)
        has_secrets = redacted_args.get("extra_body") != self._model_args.get("extra_body")
        if has_secrets:
            # This key replaces lm-eval's own record of the arguments, which is not redacted.
            info["model_args"] = redacted_args
        return info

    # Run folders

    def open_run(self, settings: RunSettings) -> Run:
        """Open the run folder for these settings, creating it if needed.

        Creating it may fit a basis, so only the first process does. The others wait for it.
        """
        if self.rank == 0:
            run = open_run(self.run_dir, self.source, settings)
            if run.path not in self.runs:
                logger.info(
                    "Traces go to %s. The same command resumes an interrupted run.", run.path
                )
        self.barrier()
        if self.rank != 0:
            run = open_run(self.run_dir, self.source, settings, create=False)
        self.runs[run.path] = run
        return run

    def _fill_cells(
        self, setup: Setup, seeded_tasks: Sequence[tuple[TaskItems, int]]
    ) -> list[Cell]:
        """Store a trace for every item of each (task, seed) pair, and return each pair's cell."""
        if self.rank == 0:
            logger.info("Detected:\n%s", format_facts(self.source.facts(setup)))
        # Check the request of every item first, since opening the run may have to fit a basis,
        # which is slow.
        distinct_tasks = dict.fromkeys(task for task, _seed in seeded_tasks)
        for task in distinct_tasks:
            self.source.check(setup, requests_to_check(task))
        run = self.open_run(self.source.settings(setup))
        items_by_cell = {}
        for task, seed in seeded_tasks:
            cell = self.begin_cell(run, task, [item.id for item in task.items], seed)
            items_by_cell[cell] = task.items
        fill(self.source, setup, run, items_by_cell)
        # A user's formula may need a replay, which requires the weights. A server has no weights.
        recorder = self.source.recorder if isinstance(self.source, WeightsSource) else None
        for cell, items in items_by_cell.items():
            store_user_scores(recorder, cell, [item.id for item in items])
        return list(items_by_cell)

    def begin_cell(self, run: Run, task: TaskItems, item_ids: Sequence[str], seed: int) -> Cell:
        """Open a task's cell, and remember its items for the summary at the evaluation's end.

        If `shard` is given, also record in the cell's folder which items belong to this shard.
        """
        cell = open_cell(run, task, seed)
        # With several processes, `item_ids` is only this process's share. In that case, pass None,
        # which makes the summary cover all answers in the cell.
        summary_ids = item_ids if self.world_size == 1 else None
        self._answered.append(AnsweredCell(cell, summary_ids, task.grading))
        if self.shard:
            # `around_evaluation` fills `_total_items`, and only the hook calls that method.
            if cell.task not in self._total_items:
                raise UspaceError(f"shard {_NEEDS_HOOK}")
            cell.plan(item_ids)  # Mark these items as awaiting an answer.
            # Store the shard's ids and the task's total, so that a report can find missing shards.
            self.shard.note(cell, item_ids, self._total_items[cell.task])
        return cell

    @property
    def seed(self) -> int:
        """The run's seed: vLLM's model argument `seed` if given, and otherwise lm-eval's `--seed`.

        lm-eval does not pass `--seed` to a model, but it does seed torch with it. So we read the
        seed back from torch. An unseeded torch has a random 64-bit seed, so a value of 2**32 or
        more is taken to mean that no seed was given.
        """
        if self.source.seed is not None:
            return self.source.seed
        torch = sys.modules.get("torch")  # If it was never imported, it was not seeded either.
        if torch is None or torch.initial_seed() >= 2**32:
            raise UspaceError(
                "This run has no seed, so it could be neither repeated nor resumed. Give --seed a "
                "number below 2**32, or call torch.manual_seed before lm_eval.evaluate."
            )
        return int(torch.initial_seed())


def __getattr__(name: str) -> type[UspaceLM]:
    """Make the model class for a source, when it is looked up as an attribute of this module.

    For example, lm-eval loads `uspace-api` from "lm_eval_uspace.harness.model:api". It then gets a
    new subclass `UspaceAPI` whose `source_name` is "api". So a new source needs no class here.
    """
    if name not in SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(f"Uspace{name.upper()}", (UspaceLM,), {"source_name": name})
