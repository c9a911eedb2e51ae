"""The seam between a run and whatever gives its answers: our loop, vLLM, a server or a file."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from lm_eval_uspace.data.draw import stream_seed
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.model.internals import OF_TASKS, require
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import NO_BASIS, BackendInfo, RunSettings, Setup
from lm_eval_uspace.store.trace import Trace
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SEED = 1234  # As lm-eval's.


@dataclass(frozen=True)
class ReusePlan:
    """What an earlier cell holds of an answer, and so what is left to do."""

    cell: Cell
    step: Literal["copy", "replay", "continue"]
    trace: Trace | None = None
    """For `copy`, the finished trace."""


@dataclass(eq=False)
class AnswerRequest:
    """One answer that a source is asked for."""

    item: Item
    task: str
    seed: int
    cell: Cell | None = None
    """Where a source may keep work in progress. `ask` has none."""
    sample: int | None = None
    """The number of a further answer to the same item, for a baseline."""
    artifact_kind: str = ""
    """The folder within the cell under which a sample's work in progress lies."""
    messages: list[Json] | None = None
    """The whole conversation, where it is more than the item's prompt."""
    prompt_ids: list[int] | None = None
    """The prompt's tokens, where an earlier trace has settled them."""
    reuse: ReusePlan | None = None

    @property
    def name(self) -> str:
        return f"item {self.item.id} of {self.task}"

    @property
    def stream(self) -> int:
        """The seed of this answer's own random numbers."""
        purpose = 0 if self.sample is None else f"sample-{self.sample}"
        return stream_seed(self.seed, self.task, self.item.id, purpose)

    def artifact(self, kind: str, key: str) -> Artifact | None:
        """Where its work in progress of this kind is kept, if anywhere."""
        ending = ".json" if self.sample is None else f"-{self.sample}.json"
        return (
            self.cell.artifact(self.artifact_kind + kind, self.item.id, key, ending)
            if self.cell
            else None
        )


Answers = Iterator[tuple[AnswerRequest, Trace]]


class Source(ABC):
    """Gives a model's answers as traces. It is built from `--model_args`, and checks them at once.

    A subclass sets `model` and `engine`, and writes `setup` and `answer`. The rest has defaults.
    """

    model_key = "pretrained"
    """The model argument that names the model."""
    model: str
    engine: BackendInfo
    recorder: "Recorder | None" = None
    """The model's weights, where they are at hand."""
    seed: int | None = None
    """The run's seed, where the source's own arguments give one."""
    budget: int | None = None
    """Its own `max_gen_toks`, for a stock task that sets none."""
    root: Path | None = None
    """Where its runs lie, so that it can go on with one as that was begun."""

    @abstractmethod
    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """How to ask our own tasks' questions, from `--gen_kwargs` and the system instruction."""

    @abstractmethod
    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> Answers:
        """Yield each request with its trace as soon as it has one. One that fails is left out."""

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """As `setup`, for a source whose budget depends on the items."""
        return self.setup(gen_kwargs, system)

    def settings(self, setup: Setup) -> RunSettings:
        """All that changes a trace, which is what tells one run from another."""
        if self.recorder:
            return self.recorder.settings(setup, self.engine)
        prompt = {"format": setup.form, "system": setup.system}
        return RunSettings(self.engine, prompt=prompt, generation=setup.generation, basis=NO_BASIS)

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:  # noqa: B027
        """Raise what can be known of one task's requests before any is answered or stored."""

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Whether a trace in a cell of this very run answers the request as it stands."""
        return trace.item.prompt == request.item.prompt

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Whether the other run's answers are this one's, as far as both go."""
        return not other.differences(run.settings, tokens_only=True)

    def reuse(
        self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]
    ) -> ReusePlan | None:
        """The best of what these cells, of the same task and seed, hold for the request."""
        return None

    def resume(self, run: Run, setup: Setup) -> None:
        """Get ready to add to this run."""
        if self.recorder:
            self.recorder.basis = run.basis

    def notes(self) -> Json:
        """What the manifest needs, beside the settings, to open the model again. No secrets."""
        return {"model_args": self.recorder.spec.saved_args()} if self.recorder else {}

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["Source", Setup]:
        """The source and setup of a stored run. `changes` may move the model, but not alter it."""
        return source_class("hf").reopen(run, changes)

    def facts(self, setup: Setup) -> dict[str, str]:
        """What was detected, in words for the terminal."""
        return {"model": self.model, "sampling": setup.generation.sampling_text()}

    def stops_at_thinking(self, setup: Setup) -> bool:
        """Whether an answer that thinks shows the setup to be wrong, and must stop the run."""
        return False

    def why_missing(self) -> str:
        """The likely cause, and the fix, where `answer` has left requests out."""
        return "if memory ran out, free some, or spread the model with parallelize=True"

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        """For each question, the log-probability that the reply begins with `word`.

        Returns:
            In place of a value, a short name for why there is none, or None after a failure.
        """
        assert self.recorder
        return self.recorder.word_logprobs(setup, questions, word)

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[str]], budget: int, *, thinks: bool
    ) -> list[str | None]:
        """The greedy reply to each, without thinking. Their turns are the user's and the model's.

        Returns:
            Each reply's whole words, which are none if it does not fit. None after a failure.
        """
        assert self.recorder
        return self.recorder.short_replies(setup, conversations, budget)


def requests_for(task: TaskItems) -> list[AnswerRequest]:
    """For `Source.check`, which looks at no seed and no cell."""
    return [AnswerRequest(item, task.name, 0) for item in task.items]


def source_class(name: str) -> type[Source]:
    """Imported answers have no source that could be asked again, so their weights stand in."""
    require(OF_TASKS)
    found: type[Source] = resolve_name(f"{__package__}.{SOURCES.get(name, SOURCES['hf'])}")
    return found


def open_source(name: str, /, **model_args: Any) -> Source:
    """The source of `--model uspace-NAME`. It takes the arguments that `lm_eval` does."""
    own = {
        key: value for key, value in model_args.items() if key not in ("run_dir", "record", "shard")
    }
    return source_class(name)(**own)
