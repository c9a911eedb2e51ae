"""The lm-eval task class behind every `uspace_*` task. The task files in tasks/ name it.

lm-eval calls its methods in this order: `download` loads the items, `build_all_requests` calls
`construct_requests` for each, our model answers the requests, `apply_filters` grades and scores
the answers, and `process_results` and `aggregation` turn that into the table of results.

The class also handles or refuses the lm-eval options that would otherwise change the benchmark
silently, such as few-shot examples and cached requests. lm-eval calls an item a "doc".
"""

import difflib
import logging
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import datasets
from lm_eval.api.filter import FilterEnsemble
from lm_eval.api.task import ConfigurableTask

from lm_eval_uspace.data.benchmarks import PAPER_BENCHMARKS
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.loading import METADATA_KEYS
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.harness.metrics import (
    RANKING_METRICS,
    Aggregations,
    ScoreFilter,
    answer_table_of,
    filter_list,
    shown_scores,
)
from lm_eval_uspace.harness.request import (
    REQUEST_TYPE,
    HarnessRequest,
    recording_models,
    refuse_foreign_model,
)
from lm_eval_uspace.model.options import OUR_MODEL_ARGS
from lm_eval_uspace.scores.compute import absence_sentences
from lm_eval_uspace.scores.registry import user_formulas
from lm_eval_uspace.sources.chat.client import CLIENT_ARGS
from lm_eval_uspace.utils.console import enable_log_output
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

logger = logging.getLogger(__name__)

MISSPELLING_SIMILARITY = 0.66
"""An unknown `--metadata` key that is this similar to one of ours is taken for a typo.

The measure is difflib's ratio, from 0 to 1, and the threshold is just a choice.
"""


class UspaceTask(ConfigurableTask):
    """An lm-eval task that asks our model for traces, and reports accuracy and each score's AUROC.

    It has one lm-eval filter for each score, and one named "answers" for accuracy and statuses.
    """

    _filters: list[FilterEnsemble]
    """The filters that lm-eval applies. The base class builds them from the config."""

    def __init__(self, config: Json) -> None:
        enable_log_output()
        # The key "class" only tells lm-eval to use this class. It is not a setting of the task.
        settings = {key: value for key, value in config.items() if key != "class"}
        # The paper's benchmarks also report `acc_paper`, the accuracy under the paper's rule.
        is_benchmark = config["dataset_kwargs"]["benchmark"] in PAPER_BENCHMARKS
        super().__init__(config={"filter_list": filter_list(is_benchmark=is_benchmark), **settings})
        self.aggregations = Aggregations(config["task"])
        self._answers_filter = self._filters[0]  # `filter_list` puts "answers" first.
        # `build_all_requests` sets the next two from lm-eval's options.
        self.system: str | None = None  # The system instruction.
        self._has_other_processes = False  # Whether lm-eval splits the items over processes.

    def download(self, dataset_kwargs: Any = None, **_unused: Any) -> None:
        """Load all of the task's items. lm-eval calls this once, before it applies `--limit`."""
        metadata = self.config.metadata
        _refuse_misspelt_keys(metadata)
        self.task_items = TaskItems.load(self.config.task, metadata, dataset_kwargs["benchmark"])
        item_set = self.task_items.item_set  # The items' source, number and hashes.
        metadata["uspace_items"] = asdict(item_set)  # lm-eval saves the metadata with its results.
        user_chose_size = metadata.get("items") is not None  # As in --metadata '{"items": 100}'.
        if user_chose_size:
            # `items` draws a new sample from the whole data set, whereas `--limit` takes the first
            # items of the task's sample. `task_alias` is the task's name in lm-eval's results.
            self.config.task_alias = f"{self.config.task} (own draw)"
        rows = _as_docs(self.task_items.items)
        self.dataset = {"test": datasets.Dataset.from_list(rows)}

    def build_all_requests(self, *, samples: list[int] | None = None, **options: Any) -> None:
        """Check the evaluation's options, and build a request for each item.

        Args:
            samples: The positions of the items that `--samples` chose, if any.
            **options: lm-eval's other options, of which only those that select items are passed on.
        """
        # Each of our models adds itself to `recording_models`. If that set is empty, the user
        # chose a model that cannot record signals, such as `--model hf`.
        if not recording_models:
            refuse_foreign_model()
        self._refuse_fewshot_and_repeats()
        if samples:
            self._sort_samples(samples)
        self._has_other_processes = options.get("world_size", 1) > 1
        self.system = options.get("system_instruction") or None
        # Pass on only the options that select items. The options for the chat template and the
        # system instruction are dropped, because our model applies both itself. So are those for
        # lm-eval's request cache, which could return requests from an earlier command.
        selection = {key: options[key] for key in ("limit", "rank", "world_size") if key in options}
        super().build_all_requests(samples=samples, **selection)

    def construct_requests(self, doc: Json, ctx: str, **options: Any) -> HarnessRequest:
        """Build the request for one item. `ctx` is the prompt that lm-eval made for it."""
        item = self.task_items.by_id[doc["id"]]
        if ctx != item.prompt:
            raise UspaceError(
                f"{self.config.task} changes the prompt (doc_to_text, description or gen_prefix), "
                "which is part of the benchmark. For your own questions, give `prompt` in "
                "--metadata."
            )
        request = HarnessRequest(
            request_type=REQUEST_TYPE,
            doc=doc,
            arguments=(ctx, dict(self.config.generation_kwargs)),
            idx=0,  # The request's number within its item, which has only this one.
            metadata=options["metadata"],
        )
        # These three attributes are our additions to lm-eval's request. Our model reads them.
        request.item = item
        request.task = self.task_items
        request.system = self.system
        return request

    def doc_to_target(self, doc: Json, doc_to_target: object = None) -> str:
        """Return the item's main gold for lm-eval's logs, or its first alias if that is empty.

        lm-eval's own method would try to evaluate a gold that looks like a Python list.
        """
        if doc["gold"]:
            return str(doc["gold"])
        return str(doc["aliases"][0]) if doc["aliases"] else ""

    def apply_filters(self) -> None:
        """Grade and score the answers. Under `--predict_only`, only pass on their text."""
        if self._predicts_only:
            for request in self.instances:
                request.filtered_resps["answers"] = str(request.resps[0])
        else:
            self._choose_filters()
            super().apply_filters()

    def _choose_filters(self) -> None:
        """Set up a filter for each score that some answer has, and log why the others are absent.

        Each filter produces one score's rows in lm-eval's table of results.
        """
        if not self.instances:  # This process has no item.
            return
        # `instances` are lm-eval's requests. Each has one response in `resps`, which is its answer.
        answers = [request.resps[0] for request in self.instances]
        # All the answers belong to one cell. `run_facts` has details from that cell's run folder.
        ((cell, run_facts),) = answer_table_of(answers).run_folder_cells()
        present_scores = set(cell.scores)
        reasons = run_facts.absent  # For each score that some answer lacks, why it is missing.
        absent_from_all = {name: why for name, why in reasons.items() if name not in present_scores}
        for sentence in absence_sentences(absent_from_all):
            logger.info("%s: %s", self.config.task, sentence)
        names = shown_scores(cell)
        if self._has_other_processes:
            # lm-eval needs the same filters in every process. A user's formula may have failed
            # here but worked in another process, so add a filter for each of the user's formulas.
            names = list(dict.fromkeys([*names, *user_formulas()]))
        self._filters = [self._answers_filter]
        for name in names:
            self._filters.append(FilterEnsemble(name, [partial(ScoreFilter, name)]))

    def process_results(self, doc: Json, results: list[Json]) -> Json:
        """Return one answer's values by metric, as a filter produced them.

        lm-eval calls this once for each filter, without saying which. Each filter therefore outputs
        a dict from metric names to values, which arrives here as `results[0]`.
        """
        return {"bypass": None} if self._predicts_only else dict(results[0])

    def aggregation(self) -> Json:
        """Return, by metric, the function that turns all answers' values into one number."""
        return super().aggregation() if self._predicts_only else self.aggregations.by_metric()

    def higher_is_better(self) -> dict[str, bool]:
        """Return the metrics that lm-eval's table marks as better when higher.

        `acc_all` is the accuracy with failed answers counted as wrong.
        """
        return dict.fromkeys((*RANKING_METRICS, "acc", "acc_paper", "acc_all"), True)

    @property
    def _predicts_only(self) -> bool:
        """Whether `--predict_only` is on. lm-eval then replaces the metrics with "bypass"."""
        return "bypass" in self._metric_fn_list

    def _refuse_fewshot_and_repeats(self) -> None:
        if self.config.num_fewshot:
            raise UspaceError(
                f"{self.config.task} is zero-shot, as in the paper, and has no examples to show. "
                "Drop --num_fewshot, and run few-shot built-in tasks in a command of their own."
            )
        if self.config.repeats != 1:
            raise UspaceError(
                f"{self.config.task} has repeats: {self.config.repeats}, but a run scores only "
                "one answer per item and seed. Run once for each --seed instead: the runs share a "
                "folder."
            )

    def _sort_samples(self, samples: list[int]) -> None:
        """Check the positions from `--samples`, then sort them and drop repeats, in place.

        lm-eval takes the items in the data set's order, but later reads their `doc_id` from this
        same list. If the list were unsorted, the items would get each other's ids.
        """
        n_items = len(self.task_items.items)
        for position in samples:
            # `isinstance` would accept True and False, since `bool` is a subclass of `int`.
            if type(position) is not int or not 0 <= position < n_items:
                raise UspaceError(
                    f"--samples has {position!r} for {self.config.task}. "
                    f"Give positions from 0 to {n_items - 1}."
                )
        samples[:] = sorted(set(samples))


def _as_docs(items: Sequence[Item]) -> list[Json]:
    """Return the items as lm-eval's docs, which its logs show. All docs need the same fields."""
    stored_items = [item.to_dict() for item in items]
    # `to_dict` omits some empty fields. A doc gets None for a field that only other items have.
    every_field_as_none = {name: None for fields in stored_items for name in fields}
    return [every_field_as_none | fields for fields in stored_items]


def _refuse_misspelt_keys(metadata: Json) -> None:
    """Raise for a `--metadata` key that is nearly one of ours.

    Other unknown keys must pass: lm-eval mixes in the model's arguments and other tasks' keys.
    """
    # `OUR_MODEL_ARGS` and `CLIENT_ARGS` are valid keys of `--model_args`. They are not typos, even
    # if they resemble one of `METADATA_KEYS`.
    for key in set(metadata).difference(METADATA_KEYS, OUR_MODEL_ARGS, CLIENT_ARGS):
        nearest = difflib.get_close_matches(
            key.lower(), METADATA_KEYS, n=1, cutoff=MISSPELLING_SIMILARITY
        )
        if nearest:
            raise UspaceError(f"Unknown key {key!r} in --metadata. Did you mean {nearest[0]}?")
