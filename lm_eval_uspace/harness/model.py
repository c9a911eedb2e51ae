"""A source as an lm-eval model. It needs no torch; `local_model.py` adds what weights allow."""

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

from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.grading.grader import Grader, check_grading, open_cell
from lm_eval_uspace.harness.builtin_evaluation import evaluate_recording
from lm_eval_uspace.harness.builtin_task import BuiltinTaskRecording
from lm_eval_uspace.harness.request import HarnessAnswer, HarnessRequest, recording_models
from lm_eval_uspace.harness.sharding import sharded
from lm_eval_uspace.harness.task import UspaceTask
from lm_eval_uspace.harness.terminal import AnsweredCell, close_with_summary
from lm_eval_uspace.model.sampling import BUDGET_KEYS, SAMPLING_KEYS
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.fill import fill
from lm_eval_uspace.sources.folders import open_run
from lm_eval_uspace.sources.source import open_source, requests_for
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import RunSettings, Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.store.verdicts import VerdictStore
from lm_eval_uspace.utils.console import aligned, show_messages
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json, digest
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.redaction import without_secrets

logger = logging.getLogger(__name__)

STOCK_BUDGET = 256  # lm-eval's own.
FOLLOWED = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")
_NEEDS_HOOK = (
    "works only within lm-eval's own evaluate or simple_evaluate, with our hook in place. Call "
    "lm_eval_uspace.register() before you import those."
)


class UspaceLM(LM):
    """Runs our tasks, and records generative stock tasks, on a source that takes messages."""

    source_name: str
    always_records = True
    """Whether it has no other way to run a stock task, and so records whatever `record` says."""

    def __init__(
        self,
        run_dir: str = "./uspace_runs",
        record: bool = False,
        shard: str | None = None,
        **args: Any,
    ) -> None:
        super().__init__()
        if not isinstance(record, bool):
            raise UspaceError(f"record={record} is not valid: give True or False.")
        self.record = record or self.always_records
        self.shard = Shard.parse(shard)
        self._wholes: dict[str, int] = {}
        self._answered: list[AnsweredCell] = []
        show_messages()
        self.source = open_source(self.source_name, **args)
        self.run_dir = self.source.root = Path(str(run_dir)).expanduser()
        self._given = {**args, "run_dir": run_dir, **({"shard": shard} if shard else {})}
        self.runs: dict[Path, Run] = {}
        self._named_template = self._evaluating = False
        recording_models.add(self)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            if self.shard:
                raise UspaceError("A shard is one process. Drop shard, or run plain lm_eval.")
            self.join_other_processes()

    def join_other_processes(self) -> None:
        raise UspaceError("One process is enough for a server. Raise num_concurrent instead.")

    def record_traces(self, requests: list[HarnessRequest]) -> list[HarnessAnswer]:
        """Answer our own tasks. Those with the same settings share a run folder and a batch."""
        if self._named_template:
            raise UspaceError(
                "--apply_chat_template NAME does not reach the uspace tasks. Drop the name, and "
                "give chat_template_args: {chat_template: NAME} in a profile."
            )
        if not self._evaluating:  # There, a stock task's metric may be named too.
            for grading in {request.task.grading for request in requests}:
                check_grading(grading)
        self._refresh()
        responses: dict[tuple[str, str], HarnessAnswer] = {}
        for alike in group_by(requests, lambda one: digest([one.args[1], one.system])).values():
            by_task = group_by(alike, lambda one: one.task_name)
            tasks = [
                replace(own[0].task, items=[one.item for one in own]) for own in by_task.values()
            ]
            setup = self.source.setup_for(tasks, alike[0].args[1], alike[0].system)
            cells = self._fill(setup, tasks)
            store = VerdictStore([cells[0].run])
            for task, cell in zip(tasks, cells, strict=True):
                grader = Grader([cell], store, task.grading)
                responses |= {
                    (task.name, i.id): HarnessAnswer.from_cell(cell, i.id, grader)
                    for i in task.items
                }
        return [responses[request.task_name, request.item.id] for request in requests]

    def around_evaluation(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        """lm-eval shows a model only requests, so the start-up hook shows it the tasks here."""
        self._answered = []
        with ExitStack() as stack:
            for task in task_dict.get("tasks", {}).values() if self.shard else ():
                assert self.shard
                if not (self.record or isinstance(task, UspaceTask)):
                    raise UspaceError(
                        f"Shards of {task.task_name} merge only if they are recorded. Add "
                        "record=True to --model_args."
                    )
                stack.enter_context(sharded(task, self.shard, self._wholes))
            return self._evaluate_recording(evaluate, task_dict) if self.record else evaluate()

    def _evaluate_recording(
        self, evaluate: Callable[[], Json | None], task_dict: Json
    ) -> Json | None:
        self._refresh()
        self._evaluating = True
        try:
            results = evaluate_recording(
                evaluate, task_dict, self.why_not_followed, self.gather_object
            )
        finally:
            self._evaluating = False
        # lm-eval copies the model's arguments into each task's metadata.
        for config in (results or {}).get("configs", {}).values():
            if config.get("metadata"):
                config["metadata"] = without_secrets(config["metadata"])
        return results

    def record_stock(self, requests: list[Instance]) -> list[object]:
        """Answer stock tasks. Those with the same settings share a run folder and a batch."""
        tasks: list[BuiltinTaskRecording] = [
            *dict.fromkeys(request.stock_task for request in requests)
        ]
        setups = {task: self.stock_setup(task) for task in tasks if task.generates}
        for alike in group_by(setups, lambda task: repr(setups[task])).values():
            cells = self._fill(setups[alike[0]], [task.task_items() for task in alike])
            for task, cell in zip(alike, cells, strict=True):
                task.cell = cell
                task.responses = {item_id: cell.read(item_id).answer for item_id in task.requests}
        return [
            response
            for task in tasks
            for response in (task.responses.values() if task.generates else self.rank_options(task))
        ]

    def stock_setup(self, task: BuiltinTaskRecording) -> Setup:
        gen_kwargs = next(iter(task.requests.values()))[0].args[1]
        asked = normalize_gen_kwargs(gen_kwargs, self.source.budget or STOCK_BUDGET)
        asked["until"] = [text for text in asked["until"] if text]
        if not asked["do_sample"]:
            asked = {k: v for k, v in asked.items() if k not in SAMPLING_KEYS}
        is_chat = task.options.get("apply_chat_template")
        return replace(self.source.setup(asked), form="messages" if is_chat else "task")

    def why_not_followed(self, gen_kwargs: Json) -> str | None:
        """Why a stock task with these settings cannot be recorded, if so."""
        if unknown := set(normalize_gen_kwargs(gen_kwargs, STOCK_BUDGET)) - set(FOLLOWED):
            raise UspaceError(
                f"A task cannot run on uspace-{self.source_name}: its generation setting "
                f"{min(unknown)} is not sent to a server. Use uspace-hf for it."
            )
        return None

    def _refuse(self, _requests: Any) -> list[Any]:
        self._check_hook()
        raise UspaceError(
            "A chat server gives one generated answer to an item, and no likelihood of a given "
            "text. Run this task with uspace-hf, or choose its generative version."
        )

    rank_options = loglikelihood = loglikelihood_rolling = generate_until = _refuse

    def apply_chat_template(
        self, chat_history: list[Json], add_generation_prompt: bool = True
    ) -> str:
        """The server has the template, so the prompt is the messages themselves."""
        if not add_generation_prompt:
            raise UspaceError(
                "This task writes the start of the reply, which a chat server cannot go on from. "
                "Drop --apply_chat_template, or use uspace-hf."
            )
        return json.dumps(chat_history, ensure_ascii=False)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        self._named_template = isinstance(chat_template, str)
        return ""

    @property
    def tokenizer_name(self) -> str:
        return f"uspace-{self.source_name}"

    def open_run(self, settings: RunSettings) -> Run:
        """The first process fits the basis, once. The others then find its folder."""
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

    def _fill(self, setup: Setup, tasks: Sequence[TaskItems]) -> list[Cell]:
        """Give every item its trace. Returns each task's cell."""
        source = self.source
        if self.rank == 0:
            logger.info("Detected:\n%s", aligned(source.facts(setup)))
        for task in tasks:  # A prompt that does not fit must not wait for the basis.
            source.check(setup, requests_for(task))
        run = self.open_run(source.settings(setup))
        wanted = {self.begin_cell(run, task): task.items for task in tasks}
        fill(source, setup, run, wanted)
        return list(wanted)

    def begin_cell(self, run: Run, task: TaskItems, ids: Sequence[str] = ()) -> Cell:
        """It is noted for the closing lines, and for a shard's report. `ids` stand in for items."""
        cell, ids = open_cell(run, task, self.seed), ids or [item.id for item in task.items]
        self._answered.append(
            AnsweredCell(cell, ids if self.world_size == 1 else None, task.grading)
        )
        if self.shard:
            if cell.task not in self._wholes:
                raise UspaceError(f"shard {_NEEDS_HOOK}")
            cell.plan(ids)
            self.shard.note(cell, ids, self._wholes[cell.task])
        return cell

    def _refresh(self) -> None:
        if self.source.recorder:
            self.source.recorder.refresh()

    def get_model_info(self) -> Json:
        """lm-eval asks for this once the results are in, and keeps it in results.json."""
        close_with_summary([path.resolve() for path in self.runs], self._answered)
        runs = [
            {"folder": str(p.resolve()), **run.settings.to_json()} for p, run in self.runs.items()
        ]
        self.runs = {}  # The next evaluation may be of other weights.
        shown = without_secrets(self._given)
        # This takes the place of lm-eval's own record of the arguments.
        has_secrets = shown.get("extra_body") != self._given.get("extra_body")
        return {"uspace_runs": runs, **({"model_args": shown} if has_secrets else {})}

    @property
    def seed(self) -> int:
        """lm-eval has seeded torch with the third value of --seed. Unseeded, that is huge."""
        if self.source.seed is not None:
            return self.source.seed
        seed = sys.modules["torch"].initial_seed() if "torch" in sys.modules else 2**63
        if seed >= 2**32:
            raise UspaceError(
                "This run has no seed, so it could be neither repeated nor resumed. Give --seed a "
                "number below 2**32, or call torch.manual_seed before lm_eval.evaluate."
            )
        return int(seed)

    def _check_hook(self) -> None:
        if self.record and not self._evaluating:
            raise UspaceError(f"record=True {_NEEDS_HOOK}")


def __getattr__(name: str) -> type[UspaceLM]:
    """The model for a registered source, as lm-eval asks for it: `model:api` for `uspace-api`."""
    if name not in SOURCES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return type(f"Uspace{name.upper()}", (UspaceLM,), {"source_name": name})
