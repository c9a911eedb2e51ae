"""The class behind every uspace task. It closes lm-eval's silent traps, or refuses them."""

import difflib
import logging
from dataclasses import asdict
from typing import Any

import datasets
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import ConfigurableTask

from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.loading import METADATA_KEYS
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.harness.metrics import RANKING_METRICS, Aggregations, filter_list
from lm_eval_uspace.harness.request import (
    REQUEST_TYPE,
    HarnessRequest,
    recording_models,
    refuse_foreign_model,
)
from lm_eval_uspace.model.options import OUR_ARGS
from lm_eval_uspace.scores.registry import SCORES, absence_sentences
from lm_eval_uspace.sources.chat.client import SERVER_ARGS
from lm_eval_uspace.utils.console import show_messages
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)


class UspaceTask(ConfigurableTask):
    _filters: list[FilterEnsemble]

    def __init__(self, config: Json) -> None:
        show_messages()
        own = {key: value for key, value in config.items() if key != "class"}
        is_benchmark = config["dataset_kwargs"]["benchmark"] in PAPER_BENCHMARKS
        super().__init__(config={"filter_list": filter_list(is_benchmark=is_benchmark), **own})
        self.aggregations = Aggregations(config["task"])
        self.system: str | None = None
        self._all_filters: list[FilterEnsemble] = self._filters

    def download(self, dataset_kwargs: Any = None, **_more: Any) -> None:
        """Runs once and before `--limit`, so the hash covers the whole draw."""
        metadata = self.config.metadata
        _refuse_misspelt(metadata)
        self.served = TaskItems.load(self.config.task, metadata, dataset_kwargs["benchmark"])
        items, item_set = self.served.items, self.served.item_set
        metadata["uspace_items"] = asdict(item_set)
        if metadata.get("items") is not None and not item_set.is_paper:
            self.config.task_alias = f"{self.config.task} (own draw)"
        self.dataset = {"test": datasets.Dataset.from_list([asdict(item) for item in items])}

    def build_all_requests(self, *, samples: list[int] | None = None, **options: Any) -> None:
        if not recording_models:
            refuse_foreign_model()
        self._refuse_other_prompts()
        if samples:
            self._put_in_order(samples)
        self.system = options.get("system_instruction") or None
        # The model applies the chat template and the system instruction, once. Cached requests
        # would bring back another command's data and settings, and building them takes no time.
        kept = {key: options[key] for key in ("limit", "rank", "world_size") if key in options}
        super().build_all_requests(samples=samples, **kept)

    def construct_requests(self, doc: Json, ctx: str, **options: Any) -> HarnessRequest:
        item = self.served.by_id[doc["id"]]
        if ctx != item.prompt:
            raise UspaceError(
                f"{self.config.task} changes the prompt (doc_to_text, description or gen_prefix), "
                "which is part of the benchmark. For own questions, give `prompt` in --metadata."
            )
        arguments = (ctx, dict(self.config.generation_kwargs))
        request = HarnessRequest(REQUEST_TYPE, doc, arguments, 0, options["metadata"])
        request.item, request.task, request.system = item, self.served, self.system
        return request

    def doc_to_target(self, doc: Json, doc_to_target: object = None) -> str:
        """lm-eval's own would try to evaluate a gold that looks like a Python list."""
        return str(doc["gold"] or next(iter(doc["aliases"]), ""))

    def apply_filters(self) -> None:
        if self._predicts_only:
            for request in self.instances:
                request.filtered_resps["answers"] = str(request.resps[0])
        else:
            self._drop_absent_scores()
            super().apply_filters()

    def _drop_absent_scores(self) -> None:
        """A score that the run cannot give gets no row in the table, and a line says why."""
        responses = [request.resps[0] for request in self.instances]
        present = {name for response in responses for name in response.judged[1]}
        reasons = (pair for response in responses for pair in response.absent.items())
        for sentence in absence_sentences({n: why for n, why in reasons if n not in present}):
            logger.info("%s: %s", self.config.task, sentence)
        self._filters = [f for f in self._all_filters if f.name in present or f.name not in SCORES]

    def process_results(self, doc: Json, results: list[Json]) -> Json:
        """lm-eval does not say which filter it asks about, so each filter names its metrics."""
        return {"bypass": None} if self._predicts_only else dict(results[0])

    def aggregation(self) -> Json:
        return super().aggregation() if self._predicts_only else self.aggregations.by_metric()

    def higher_is_better(self) -> dict[str, bool]:
        return dict.fromkeys((*RANKING_METRICS, "acc", "acc_paper", "acc_all"), True)

    @property
    def _predicts_only(self) -> bool:
        return "bypass" in self._metric_fn_list

    def _refuse_other_prompts(self) -> None:
        if self.config.num_fewshot:
            raise UspaceError(
                f"{self.config.task} is zero-shot, as in the paper, and has no examples to show. "
                "Drop --num_fewshot, and run few-shot stock tasks in a command of their own."
            )
        if self.config.repeats != 1:
            raise UspaceError(
                f"{self.config.task} has repeats: {self.config.repeats}, but a score belongs to "
                "one trace. Run once for each --seed instead: the runs share a folder."
            )

    def _put_in_order(self, samples: list[int]) -> None:
        """In place: lm-eval serves items in their own order, but labels them by this very list."""
        count = len(self.served.items)
        if bad := [i for i in samples if type(i) is not int or not 0 <= i < count]:
            raise UspaceError(
                f"--samples has {bad[0]!r} for {self.config.task}. "
                f"Give positions from 0 to {count - 1}."
            )
        samples[:] = sorted(set(samples))


def _refuse_misspelt(metadata: Json) -> None:
    """Only near misses: lm-eval mixes the model's arguments and other tasks' keys into these."""
    for key in set(metadata) - {*METADATA_KEYS, *OUR_ARGS, *SERVER_ARGS}:
        if close := difflib.get_close_matches(key.lower(), METADATA_KEYS, n=1, cutoff=0.66):
            raise UspaceError(f"Unknown key {key!r} in --metadata. Did you mean {close[0]}?")
