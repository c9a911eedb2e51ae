"""`UspaceLM`, the lm-eval model that gets its answers from one of our sources.

lm-eval calls the method that a request's type names. Our own tasks' requests go to
`record_traces`, and those of recorded built-in tasks go to `record_builtin`. Both store the
answers in run folders, and generate only those that are not stored yet.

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


class UspaceLM(LM):
    """An lm-eval model that runs our tasks, and records built-in tasks that generate answers.

    The arguments come from `--model_args`.

    Args:
        run_dir: The folder that holds the run folders.
        record: Whether to record built-in tasks too.
        shard: "I/N", to answer only one of N shares of each task's items.
        **source_args: All other arguments, which go to the source.
    """

    source_name: str
    """The source's name in `SOURCES`, such as "api". Each subclass sets it."""
    always_records = True
    """Whether `record` is ignored, because recording is the only way to run a built-in task."""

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
        if shard:
            self._model_args["shard"] = shard
        self._total_items: dict[str, int] = {}
        """Under `shard`, each task's number of items in all shards together."""
        self._answered: list[AnsweredCell] = []
        """What the current evaluation has asked for, for its closing summary."""
        self._has_named_template = False
        """Whether `--apply_chat_template` was given a template's name."""
        self._is_recording = False
        """Whether an evaluation that records built-in tasks is under way."""

        # Our tasks look in this set, so that they can fail early if none of our models exists.
        recording_models.add(self)
        # `accelerate launch` and `torchrun` set WORLD_SIZE to the number of their processes.
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if self.shard:
                raise UspaceError("A shard is one process. Drop shard, or run plain lm_eval.")
            self.join_other_processes()

    def join_other_processes(self) -> None:
        """Connect to the other processes of this launch. A server gains nothing, so this raises."""
        raise UspaceError("One process is enough for a server. Raise num_concurrent instead.")

    # Our own tasks

    def record_traces(self, requests: list[HarnessRequest]) -> list[HarnessAnswer]:
        """Answer the requests of our own tasks, in their order.

        Tasks with the same settings share a run folder, and are generated together.
        """
        if self._has_named_template:
            raise UspaceError(
                "--apply_chat_template NAME does not reach the uspace tasks. Drop the name, and "
                "give chat_template_args: {chat_template: NAME} in a profile."
            )
        # When recording, `evaluate_recording` has checked this, and allows built-in metrics too.
        if not self._is_recording:
            for grading in {request.task.grading for request in requests}:
                check_grading(grading)
        self.source.refresh()  # The model may have been trained since the last evaluation.
        answers: dict[tuple[str, str], HarnessAnswer] = {}
        by_settings = group_by(
            requests, lambda request: digest([request.gen_kwargs, request.system])
        )
        for same_settings in by_settings.values():
            answers.update(self._answer_together(same_settings))
        return [answers[request.task_name, request.item.id] for request in requests]

    def _answer_together(
        self, requests: list[HarnessRequest]
    ) -> dict[tuple[str, str], HarnessAnswer]:
        """Answer requests that have the same settings. Return the answers by task and item id."""
        tasks = []
        for task_requests in group_by(requests, lambda request: request.task_name).values():
            requested_items = [request.item for request in task_requests]
            tasks.append(replace(task_requests[0].task, items=requested_items))
        setup = self.source.setup_for(tasks, requests[0].gen_kwargs, requests[0].system)
        cells = self._fill_cells(setup, [(task, self.seed) for task in tasks])

        store = VerdictStore([cells[0].run])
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

        lm-eval shows a model only requests, never tasks. So our start-up hook wraps lm-eval's
        `evaluate`, and calls this method with the real function and the tasks.
        """
        self._answered = []
        with ExitStack() as stack:
            if self.shard:
                for task in task_dict.get("tasks", {}).values():
                    if not self.record and not isinstance(task, UspaceTask):
                        raise UspaceError(
                            f"Shards of {task.task_name} merge only if they are recorded. Add "
                            "record=True to --model_args."
                        )
                    stack.enter_context(sharded(task, self.shard, self._total_items))
            results = self._evaluate_recording(evaluate, task_dict) if self.record else evaluate()
        if results:  # Of several processes, only the first has any.
            tasks = task_dict.get("tasks", {})
            make_results_plain(
                results, [name for name in tasks if isinstance(tasks[name], UspaceTask)]
            )
        return results

    def _evaluate_recording(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        """Run the evaluation with built-in tasks recorded, and keep secrets out of its results."""
        self.source.refresh()
        self._is_recording = True
        try:
            results = evaluate_recording(
                evaluate, task_dict, self.why_not_recordable, self.gather_object
            )
        finally:
            self._is_recording = False
        if results:
            # lm-eval copies the model's arguments into each task's metadata.
            for config in results.get("configs", {}).values():
                if config.get("metadata"):
                    config["metadata"] = without_secrets(config["metadata"])
        return results

    def record_builtin(self, requests: list[Instance]) -> list[object]:
        """Answer the requests of recorded built-in tasks, which arrive one task after the other.

        Tasks with the same settings share a run folder, and are generated together.
        """
        # Each request points to its task's recording. This lists each recording once, in order.
        tasks: list[BuiltinTaskRecording] = list(
            dict.fromkeys(request.recording for request in requests)
        )
        setups = {task: self.builtin_setup(task) for task in tasks if task.generates_answers}
        # A setup cannot be a dict's key, so its `repr` stands for it.
        for same_setup in group_by(setups, lambda task: repr(setups[task])).values():
            self._record_samples(setups[same_setup[0]], same_setup)

        responses: list[object] = []
        for task in tasks:
            if task.generates_answers:
                responses += task.answers_in_request_order()
            else:
                responses += self.rank_options(task)
        return responses

    def _record_samples(self, setup: Setup, tasks: Sequence[BuiltinTaskRecording]) -> None:
        """Answer built-in tasks under one setup, once for each repeat, and set their `samples`."""
        seeded_tasks = []
        for task in tasks:
            items = task.task_items()
            # Each repeat gets its own seed, and so its own cell: under seed 7, these are 7, 70001,
            # ...
            seeded_tasks += [(items, sample_seed(self.seed, n)) for n in range(task.repeats)]
        cells_by_task = group_by(self._fill_cells(setup, seeded_tasks), lambda cell: cell.task)
        for task in tasks:
            for cell in cells_by_task[task.name]:
                answers = {item_id: cell.read(item_id).answer for item_id in task.requests}
                task.samples.append(RecordedSample(cell, answers))

    def builtin_setup(self, task: BuiltinTaskRecording) -> Setup:
        """Return the setup that follows a built-in task's generation settings."""
        _prompt, gen_kwargs = task.first_request.args
        # `source.budget` is the model argument `max_gen_toks`, or None. It applies only if the task
        # sets no budget.
        settings = normalize_gen_kwargs(gen_kwargs, self.source.budget or LM_EVAL_BUDGET)
        settings["until"] = [stop_string for stop_string in settings["until"] if stop_string]
        if not settings["do_sample"]:
            settings = {key: value for key, value in settings.items() if key not in SAMPLING_KEYS}
        # `form` tells the source how to read a prompt. With a chat template, that is the JSON of
        # messages that `apply_chat_template` below returns. Otherwise it is the task's own text.
        is_chat = task.request_build_options.get("apply_chat_template")
        return replace(self.source.setup(settings), form="messages" if is_chat else "task")

    def why_not_recordable(self, gen_kwargs: Json) -> str | None:
        """Return why a built-in task with these settings must run unrecorded, or None.

        A server cannot run a task unrecorded, so this version raises an error instead.
        """
        settings = normalize_gen_kwargs(gen_kwargs, LM_EVAL_BUDGET)
        unsupported = set(settings) - set(SUPPORTED_SETTINGS)
        if unsupported:
            raise UspaceError(
                f"A task cannot run on uspace-{self.source_name}: its generation setting "
                f"{min(unsupported)} is not sent to a server. Use uspace-hf for it."
            )
        return None

    def _refuse_requests(self, _requests: Any) -> list[Any]:
        """Raise the error for requests that only a model with local weights can answer."""
        self._require_hook()
        raise UspaceError(
            "A chat server gives one generated answer to an item, and no likelihood of a given "
            "text. Run this task with uspace-hf, or choose its generative version."
        )

    rank_options = _refuse_requests
    loglikelihood = _refuse_requests
    loglikelihood_rolling = _refuse_requests
    generate_until = _refuse_requests  # Only a task that cannot be recorded gets here.

    def _require_hook(self) -> None:
        """Raise if built-in tasks should be recorded, but `around_evaluation` was not called."""
        if self.record and not self._is_recording:
            raise UspaceError(f"record=True {_NEEDS_HOOK}")

    # What else lm-eval asks of a model

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
        """Return the chat messages as JSON, since the server applies the real template.

        `add_generation_prompt` is False where a task's `gen_prefix` begins the answer. The last
        message is then the model's, and from that the source knows to have it continued.
        """
        return json.dumps(chat_history, ensure_ascii=False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """Return the template for lm-eval's records: an empty one, as the server's is unknown.

        The argument is the value of `--apply_chat_template`, which can be a template's name.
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
        self.runs = {}  # The next evaluation may be of other weights.
        info: Json = {"uspace_runs": run_records}
        redacted_args = without_secrets(self._model_args)
        if redacted_args.get("extra_body") != self._model_args.get("extra_body"):
            # This key replaces lm-eval's own record of the arguments, which has the secrets.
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

    def _fill_cells(self, setup: Setup, tasks: Sequence[tuple[TaskItems, int]]) -> list[Cell]:
        """Store a trace for every item of each pair of a task and a seed, and return its cell."""
        if self.rank == 0:
            logger.info("Detected:\n%s", format_facts(self.source.facts(setup)))
        # Check the prompts first, since opening the run may take long to fit a basis.
        for task in dict(tasks):  # Each task once, though it may come with several seeds.
            self.source.check(setup, requests_to_check(task))
        run = self.open_run(self.source.settings(setup))
        items_by_cell = {}
        for task, seed in tasks:
            cell = self.begin_cell(run, task, [item.id for item in task.items], seed)
            items_by_cell[cell] = task.items
        fill(self.source, setup, run, items_by_cell)
        recorder = self.source.recorder if isinstance(self.source, WeightsSource) else None
        for cell, items in items_by_cell.items():
            store_user_scores(recorder, cell, [item.id for item in items])
        return list(items_by_cell)

    def begin_cell(self, run: Run, task: TaskItems, item_ids: Sequence[str], seed: int) -> Cell:
        """Open a task's cell, and note which items this evaluation asks of it.

        The note goes into the closing summary. Under `shard` it is also stored in the cell, so
        that a report can tell which shards are missing.
        """
        cell = open_cell(run, task, seed)
        # One of several processes knows only its own items, so its summary reads the whole cell.
        summary_ids = item_ids if self.world_size == 1 else None
        self._answered.append(AnsweredCell(cell, summary_ids, task.grading))
        if self.shard:
            # `around_evaluation` arranges for these totals, so a lacking one means that it never
            # ran.
            if cell.task not in self._total_items:
                raise UspaceError(f"shard {_NEEDS_HOOK}")
            cell.plan(item_ids)  # Store the ids, so that a report can tell an unfinished run.
            self.shard.note(cell, item_ids, self._total_items[cell.task])
        return cell

    @property
    def seed(self) -> int:
        """The run's seed: the source's own if it has one, and otherwise that of `--seed`.

        lm-eval does not pass `--seed` to a model. But it seeds torch with the flag's third value,
        so we read that back. If nobody has seeded torch, its seed is a random 64-bit number.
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

    For example, `uspace-api` is registered as "lm_eval_uspace.harness.model:api". This way a new
    source needs no class of its own here.
    """
    if name not in SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(f"Uspace{name.upper()}", (UspaceLM,), {"source_name": name})
