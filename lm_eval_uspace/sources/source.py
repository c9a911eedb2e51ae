"""The interface between a run and whatever gives its answers: our loop, vLLM, a server or a file.

A command opens a `Source` with `open_source`, and asks it for a `Setup` and the run's settings.
`fill` then makes an `AnswerRequest` for each item. The source's `ReusePolicy` looks for stored
work to start from, which gives a `ReusePlan`, and the source answers the requests that remain.

A source that has the model's weights at hand is a `WeightsSource` (see weights_source.py).
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Literal, Protocol

from lm_eval_uspace.data.draw import random_stream_seed
from lm_eval_uspace.data.item import Item
from lm_eval_uspace.data.prompts import Turn
from lm_eval_uspace.data.tasks import TaskItems
from lm_eval_uspace.model.internals import LM_EVAL_NAMES_FOR_TASKS, require_lm_eval_names
from lm_eval_uspace.sources import SOURCES
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.store.artifact import Artifact
from lm_eval_uspace.store.backends import BackendInfo
from lm_eval_uspace.store.cell import Cell
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import NO_BASIS, PromptSettings, RunSettings, Setup
from lm_eval_uspace.store.trace import Floats32, Trace
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_SEED = 1234  # The same as lm-eval's default.
# These model arguments are about the run, and no source takes them.
_RUN_ARGS = ("run_dir", "record", "shard")


@dataclass(frozen=True)
class ReusePlan:
    """Where an answer's stored work lies, and what is left to do with it.

    Attributes:
        cell: The cell that holds the work.
        step: `copy` if the trace is complete, `replay` if its tokens are complete but lack
            signals, and `continue` if more tokens must be generated.
        trace: The finished trace, for `copy`. If it is None, the source builds it in `answer`.
    """

    cell: Cell
    step: Literal["copy", "replay", "continue"]
    trace: Trace | None = None


@dataclass(eq=False)
class AnswerRequest:
    """One answer that a source is asked for."""

    item: Item
    task: str
    seed: int
    cell: Cell | None = None
    """Where a source may keep work in progress. `ask` has none."""
    sample: int | None = None
    """For a baseline that draws several answers to an item, which of them this is."""
    artifact_kind: str = ""
    """For a baseline's sample, a subfolder of the cell that `artifact` puts before `kind`.

    It is "" for a run's own answer.
    """
    messages: list[Json] | None = None
    """The whole conversation, where it is more than the item's prompt."""
    prompt_ids: list[int] | None = None
    """The prompt's tokens, if they are taken from an earlier trace and not encoded again."""
    reuse: ReusePlan | None = None
    """The stored work to start from, if `fill` found any."""

    @property
    def name(self) -> str:
        """The item and task, for messages."""
        return f"item {self.item.id} of {self.task}"

    @property
    def sampling_seed(self) -> int:
        """The seed of this answer's own random numbers."""
        # A sample gets another seed than the run's own answer to the item, which is marked by 0.
        purpose = 0 if self.sample is None else f"sample-{self.sample}"
        return random_stream_seed(self.seed, self.task, self.item.id, purpose)

    def artifact(self, kind: str, key: str) -> Artifact | None:
        """Return the file for this request's work in progress, or None if it has no cell.

        Args:
            kind: The kind of work, such as `generated` or `replies`.
            key: A hash of the inputs that the work depends on.
        """
        if not self.cell:
            return None
        ending = ".json" if self.sample is None else f"-{self.sample}.json"
        return self.cell.artifact(self.artifact_kind + kind, self.item.id, key, ending)


RequestTraces = Iterator[tuple[AnswerRequest, Trace]]
"""Requests with their traces, in the order in which they finish."""


class ReusePolicy:
    """Decides which stored work can stand for a new answer. `fill` asks it before the source.

    This base class accepts a run's own traces, and takes nothing from other runs.
    """

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a stored trace, from a cell of this same run, answers the request."""
        return trace.item.has_same_prompt_as(request.item)  # The same prompt and earlier messages.

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether `other` draws the same tokens as `run`, so that `run` can reuse them."""
        return not other.differences(run.settings, tokens_only=True)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to reuse the best work that these cells hold for the request, or None.

        The cells have the request's task and seed.
        """
        return None


class FollowUpAnswerer(Protocol):
    """Whatever answers the baselines' short questions about an answer: weights, or a server."""

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, thinks: bool
    ) -> list[float | str | None]:
        """Return for each question the log-probability that the answer begins with `word`.

        The baseline P(True) uses this. `thinks` says whether the model normally thinks, so that
        a server can be told not to.

        Returns:
            For each question a number, a short name for why there is none, or None if its
            request failed.
        """

    def short_replies(
        self, setup: Setup, conversations: Sequence[Sequence[Turn]], budget: int, *, thinks: bool
    ) -> list[str | None]:
        """Return the model's greedy answer to each conversation, with its thinking turned off.

        A conversation lists the user's and the model's turns, alternating. `thinks` says whether
        the model normally thinks.

        Returns:
            Each answer, cut to the whole words that fit in `budget` tokens, so possibly empty.
            None where a request failed.
        """


@dataclass(frozen=True)
class NewRunContents:
    """What a source adds to a run folder when that is created."""

    basis: Floats32 | None = None
    """The basis [hidden size, 4], if the run has one."""
    provenance: Json = field(default_factory=dict)
    """Facts about the model and the machine, for the manifest's `provenance`."""
    manifest: Json = field(default_factory=dict)
    """Further fields for the manifest, such as the arguments that open the model again."""


class Source(ABC):
    """The base class of everything that gives a model's answers as traces.

    A source is built from `--model_args`, and checks them at once. A subclass sets `model` and
    `engine`, and implements `setup` and `answer`. The rest has defaults.
    """

    model_argument_name = "pretrained"
    """The model argument that names the model."""
    is_import = False
    """Whether its answers were saved earlier, so that progress must not speak of generating."""
    model: str
    """The model's name."""
    engine: BackendInfo
    """The source's name, and those of its options that change the answers."""
    seed: int | None = None
    """The run's seed, where the source's own arguments give one."""
    budget: int | None = None
    """The model argument `max_gen_toks`, for a built-in task that sets no budget."""
    root: Path | None = None
    """The folder that holds the run folders. A source looks there for what an earlier run chose,
    such as its budget, so that it can resume that run with the same settings."""

    @classmethod
    def from_args(cls, **model_args: Any) -> "Source":
        """Build the source. Override this if some arguments call for a wrapper around it."""
        return cls(**model_args)

    def set_runs_folder(self, root: Path) -> None:
        """Tell the source which folder holds its runs."""
        self.root = root

    @abstractmethod
    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the setup for our own tasks, from `--gen_kwargs` and the system instruction."""

    @abstractmethod
    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Yield each request with its trace as soon as it has one. A failed request is left out."""

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup for these tasks. Override this if the budget depends on the items."""
        return self.setup(gen_kwargs, system)

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings, which are all that tells one run from another."""
        prompt = PromptSettings(format=setup.form, system=setup.system)
        return RunSettings(
            engine=self.engine, prompt=prompt, generation=setup.generation, basis=NO_BASIS
        )

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:  # noqa: B027
        """Raise any error that one task's requests show before any is answered or stored."""

    @property
    def reuse_policy(self) -> ReusePolicy:
        """What decides which stored work can stand for this source's answers."""
        return ReusePolicy()

    def new_run_contents(self, settings: RunSettings) -> NewRunContents:
        """Return what a new run folder gets besides its settings. It must hold no secret."""
        return NewRunContents()

    def resume(self, run: Run, setup: Setup) -> None:  # noqa: B027
        """Prepare to add answers to this run, which may be new."""

    def refresh(self) -> None:  # noqa: B027
        """Notice whether the model has changed since it was last used, as training changes it."""

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["Source", Setup]:
        """Return the source and setup of a stored run. By default its weights are loaded locally.

        `changes` are model arguments. They may say where the model is now, but must not alter it.
        """
        return source_class("hf").reopen(run, changes)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Return what was detected about the model, as labelled lines for the terminal."""
        return {"model": self.model, "sampling": setup.generation.sampling_text()}

    def refuses_thinking(self, setup: Setup) -> bool:
        """Return whether the run must stop with an error if an answer turns out to have thinking.

        That is so if the model was only assumed not to think.
        """
        return False

    def why_missing(self) -> str:
        """Return the likely cause, and the fix, after `answer` has left requests out."""
        return "if memory ran out, free some, or spread the model with parallelize=True"

    @property
    def follow_ups(self) -> FollowUpAnswerer:
        """What answers the baselines' short questions about an answer."""
        raise UspaceError(f"The source {self.engine.name} cannot be asked about an answer.")


def requests_to_check(task: TaskItems) -> list[AnswerRequest]:
    """Return a request for each of a task's items, for `Source.check`, which ignores the seed."""
    return [AnswerRequest(item, task.name, seed=0) for item in task.items]


def source_class(name: str) -> type[Source]:
    """Import and return the class of the source with this name.

    Any name that is not in `SOURCES` gives the local source. So when `uspace score` reopens a run
    of imported answers, the model's weights answer its new questions, which files cannot.
    """
    require_lm_eval_names(
        LM_EVAL_NAMES_FOR_TASKS
    )  # Fail clearly if the installed libraries lack internals that we use.
    module_and_class = SOURCES.get(name, SOURCES["hf"])
    cls: type[Source] = resolve_name(f"{__package__}.{module_and_class}")
    return cls


def open_source(name: str, /, **model_args: Any) -> Source:
    """Build the source of `--model uspace-NAME` from the arguments that `lm_eval` would take."""
    source_args = {key: value for key, value in model_args.items() if key not in _RUN_ARGS}
    return source_class(name).from_args(**source_args)
