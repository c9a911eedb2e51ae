"""`ScoringContext`, the state that the methods of one command share within one run folder.

`uspace score` and `uspace study` create a context for each run, and pass it to every
`ScoringMethod`. A *method* is a baseline, a user's formula or a study. The module also has
`parse_whole_number`, which parses those commands' numeric options.
"""

from argparse import ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from lm_eval_uspace.grading.grader import Grader
from lm_eval_uspace.model.options import parse_args
from lm_eval_uspace.scores.baselines.trace_refs import TraceRef, choose_traces
from lm_eval_uspace.sources.source import Source, source_class
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.store.shard import Shard
from lm_eval_uspace.store.verdicts import VerdictStore

if TYPE_CHECKING:  # Importing the recorder would load torch.
    from lm_eval_uspace.sources.recorder import Recorder


class TrainingSample(NamedTuple):
    """The answers of one cell that a supervised method may be trained on."""

    item_ids: frozenset[str]
    label_bias: str = ""
    """Why the cell's labelled answers are a biased sample, or "" if they are not.

    A sample is biased if, for example, people labelled only the surest answers. Nothing may be
    trained on a biased sample, so its `item_ids` is empty.
    """


FindTrainingSample = Callable[[Cell, Callable[[Cell], Grader]], TrainingSample]
"""The type of the function `training_sample(cell, grader_of)` in `analysis/read/`.

`ScoringContext` gets the function as an argument, because `scores/` must not import `analysis/`.
`grader_of(cell)` returns the grader of any cell in the run. One grader would not be enough, since
the test for a biased sample may also read the run's other cells.
"""


class ScoringContext:
    """The traces to score, the command's options, and the run's model if a method asks for it.

    Attributes:
        run: The run whose traces are scored.
        options: The command's parsed arguments.
        model_args: The parsed `--model_args`, except `shard`. They override the arguments that the
            run was made with.
        shard: This process's share of the items, or None if the command is not sharded.
        other_shards_ids: For each cell, the ids of the items that are left to other shards.
        refs_by_cell: For each cell, references to the traces that this process scores. A reference
            loads its trace on demand. Failed answers are left out.
    """

    def __init__(
        self,
        run: Run,
        cells: Sequence[Cell],
        options: Namespace,
        find_training_sample: FindTrainingSample,
    ) -> None:
        self.run = run
        self.options = options
        self.model_args = parse_args(options.model_args)
        self.shard = Shard.parse(self.model_args.pop("shard", None))

        self.other_shards_ids: dict[Cell, set[str]] = {}
        self.refs_by_cell: dict[Cell, list[TraceRef]] = {}
        for cell in cells:
            other_ids: set[str] = set()
            if self.shard:
                # `planned_ids` lists all of the cell's items, whether answered yet or not.
                other_ids = cell.planned_ids() - self.shard.item_ids_in(cell)
            # `--limit` applies before the other shards' items are taken out, so all shards together
            # score the same traces as an unsharded command would.
            chosen = choose_traces(cell, options.limit)
            self.other_shards_ids[cell] = other_ids
            self.refs_by_cell[cell] = [ref for ref in chosen if ref.item.id not in other_ids]

        self._verdicts = VerdictStore([run])
        self._graders: dict[Cell, Grader] = {}
        self._find_training_sample = find_training_sample
        self._training_samples: dict[Cell, TrainingSample] = {}
        self._source_and_setup: tuple[Source, Setup] | None = None

    def open_source(self) -> tuple[Source, Setup]:
        """Return the run's source and setup. This loads no weights.

        The first call rebuilds the source from the run's manifest and `model_args`. It raises
        `UspaceError` if the result does not match the settings in the manifest.
        """
        if self._source_and_setup is None:
            source_type = source_class(self.run.settings.source)
            self._source_and_setup = source_type.reopen(self.run, self.model_args)
        return self._source_and_setup

    @property
    def setup(self) -> Setup:
        """How the run asked its model."""
        _, setup = self.open_source()
        return setup

    @property
    def recorder(self) -> "Recorder":
        """The run's recorder, for a method that needs the weights."""
        self.run.require_weights()  # Raises `UspaceError` if the run used no local weights.
        source, _ = self.open_source()
        assert isinstance(source, WeightsSource)
        return source.recorder

    def grader(self, cell: Cell) -> Grader:
        """Return a cell's grader. It uses the run's grading rule unless `--grading` is given."""
        if cell not in self._graders:
            self._graders[cell] = Grader([cell], self._verdicts, self.options.grading)
        return self._graders[cell]

    def training_sample(self, cell: Cell) -> TrainingSample:
        """Return the answers of a cell that a supervised method may be trained on."""
        if cell not in self._training_samples:
            self._training_samples[cell] = self._find_training_sample(cell, self.grader)
        return self._training_samples[cell]

    def unload(self) -> None:
        """Free the model's weights, if they were loaded."""
        if self._source_and_setup is None:
            return
        source, _ = self._source_and_setup
        if isinstance(source, WeightsSource):
            source.recorder.unload()


def parse_whole_number(minimum: int, text: str) -> int:
    """Parse an option as an integer of at least `minimum`.

    Give it to argparse as `type=partial(parse_whole_number, minimum)`.
    """
    if not text.isdecimal() or int(text) < minimum:
        raise ArgumentTypeError(f"give a whole number, {minimum} or more")
    return int(text)
