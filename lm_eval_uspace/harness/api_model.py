"""`--model uspace-api`."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from lm_eval.models.utils import normalize_gen_kwargs

from lm_eval_uspace.console import aligned
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.errors import UspaceError
from lm_eval_uspace.files import Json
from lm_eval_uspace.harness.base import UspaceLM, Wanted
from lm_eval_uspace.harness.stock_task import StockTask
from lm_eval_uspace.model.sampling import BUDGET_KEYS, SAMPLING_KEYS
from lm_eval_uspace.sources.requests import Requests
from lm_eval_uspace.sources.server import ServerModel
from lm_eval_uspace.store.cell import Cell

logger = logging.getLogger(__name__)

STOCK_BUDGET = 256  # lm-eval's own.
FOLLOWED = (*BUDGET_KEYS, *SAMPLING_KEYS, "do_sample", "until", "think_budget")


class UspaceAPI(UspaceLM[Requests]):
    """It has no other way to run a stock task, so it records them whatever `record` says."""

    def __init__(self, run_dir: str = "./uspace_runs", record: bool = True, **args: Any) -> None:
        super().__init__(run_dir, record)
        self.record = True
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise UspaceError("One process is enough for a server. Raise num_concurrent instead.")
        self.model = ServerModel(**args)

    def our_way(
        self, gen_kwargs: Json, system: str | None, items: Mapping[str, Sequence[Item]]
    ) -> Requests:
        return Requests.choose(self.model.options, gen_kwargs, system)

    def stock_way(self, task: StockTask) -> Requests:
        gen_kwargs = next(iter(task.requests.values()))[0].args[1]
        asked = normalize_gen_kwargs(gen_kwargs, self.model.options.max_gen_toks or STOCK_BUDGET)
        asked["until"] = [text for text in asked["until"] if text]
        if not asked["do_sample"]:
            asked = {k: v for k, v in asked.items() if k not in SAMPLING_KEYS}
        form = "messages" if task.options.get("apply_chat_template") else "task"
        return replace(Requests.choose(self.model.options, asked, None), form=form)

    def why_not_followed(self, gen_kwargs: Json) -> str | None:
        if unknown := set(normalize_gen_kwargs(gen_kwargs, STOCK_BUDGET)) - set(FOLLOWED):
            raise UspaceError(
                f"A task cannot run on uspace-api: its generation setting {min(unknown)} is not "
                "sent to a server. Use uspace-hf for it."
            )
        return None

    def fill(self, way: Requests, wanted: list[Wanted], seed: int) -> dict[str, Cell]:
        logger.info("Asking:\n%s", aligned(self.model.facts(way)))
        tracer = self.model.tracer(way)
        run = self.open_run(tracer.open_run)
        cells = self.cells_of(run, wanted, seed)
        self.model.record(run, tracer, way, {cells[one.task]: one.items for one in wanted})
        return cells

    def model_info(self) -> Json:
        return {}

    def refuse(self, *_args: object, **_options: object) -> NoReturn:
        self._check_hook()
        raise UspaceError(
            "A chat server gives one generated answer to an item, and no likelihood of a given "
            "text. Run this task with uspace-hf, or choose its generative version."
        )

    rank_options = loglikelihood = loglikelihood_rolling = generate_until = refuse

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

    def chat_template(self, chat_template: bool | str = False) -> str:
        self._named_template = isinstance(chat_template, str)
        return ""

    @property
    def tokenizer_name(self) -> str:
        return "uspace-api"
