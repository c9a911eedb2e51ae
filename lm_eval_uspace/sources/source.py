"""The interface between a run and whatever gives its answers: our engine, vLLM, a server or files.

A command opens a `Source` with `open_source`, and asks it for a `Setup` and the run's settings.
The function `fill`, in fill.py, then makes an `AnswerRequest` for each item. The source's
`ReusePolicy` looks for *stored work* that can be reused, such as a sibling run's trace or the
tokens of an interrupted answer, and describes it in a `ReusePlan`. `Source.answer` then produces
each trace that cannot simply be copied.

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
# These keys of `--model_args` configure the run, so `open_source` does not pass them to the source.
_RUN_ARGS = ("run_dir", "record", "shard")


@dataclass(frozen=True)
class ReusePlan:
    """Which cell has stored work for an answer, and what is left to do.

    Attributes:
        cell: The cell that holds the work.
        step: `copy` if the model has nothing left to do, `replay` if the tokens are complete but
            lack signals, and `continue` if more tokens must be generated.
        trace: The finished trace, if there is one. Otherwise `Source.answer` builds the trace from
            the stored tokens or completion. A server's completion needs this even for `copy`.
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
    """Where a source may keep work in progress. None in the Python API's `ask`."""
    sample: int | None = None
    """The sample's index if a baseline draws several answers, or None for the run's own answer."""
    artifact_folder: str = ""
    """The subfolder of the cell that holds this request's artifacts, with a trailing "/".

    A baseline's samples use a subfolder. For the run's own answer, the value is "".
    """
    messages: list[Json] | None = None
    """A conversation that is given apart from the item, as in a call to `ask`, or else None."""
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
        # `purpose` is hashed into the seed, so that each sample differs from the others and from
        # the run's own answer, whose purpose is 0.
        purpose = 0 if self.sample is None else f"sample-{self.sample}"
        return random_stream_seed(self.seed, self.task, self.item.id, purpose)

    def artifact(self, kind: str, key: str) -> Artifact | None:
        """Return the file for this request's work in progress, or None if it has no cell.

        Args:
            kind: The subfolder's name, such as "generated" for tokens or "replies" for completions.
            key: A hash of the inputs that the work depends on.
        """
        if not self.cell:
            return None
        ending = ".json" if self.sample is None else f"-{self.sample}.json"
        return self.cell.artifact(self.artifact_folder + kind, self.item.id, key, ending)


RequestTraces = Iterator[tuple[AnswerRequest, Trace]]
"""Requests with their traces, in the order in which they finish."""


class ReusePolicy:
    """Decides which stored work can be reused, so that the source need not answer again.

    `accepts` checks a trace that the run already has. For the other requests, `can_reuse` selects
    the sibling runs that may hold reusable work, and `plan` picks the work. In this base class,
    `plan` never picks any, so only a run's own finished traces are used.
    """

    def accepts(self, setup: Setup, request: AnswerRequest, cell: Cell, trace: Trace) -> bool:
        """Return whether a stored trace, from a cell of this same run, answers the request."""
        return trace.item.has_same_prompt_as(request.item)

    def can_reuse(self, run: Run, other: Run) -> bool:
        """Return whether the two runs agree in every setting that affects the generated tokens."""
        return not other.differences(run.settings, tokens_only=True)

    def plan(self, setup: Setup, request: AnswerRequest, cells: Sequence[Cell]) -> ReusePlan | None:
        """Return a plan to reuse the best work that these cells hold for the request, or None.

        The cells have the request's task and seed.
        """
        return None


class FollowUpAnswerer(Protocol):
    """Answers a baseline's follow-up questions, such as "Is this answer true?".

    Local weights and servers both implement this protocol. Both methods ask the model to answer
    without thinking. Their argument `normally_thinks` says whether the run's stored answers have
    thinking. If they do, a server is sent the request fields that turn the thinking off.
    """

    def word_logprobs(
        self, setup: Setup, questions: Sequence[str], word: str, *, normally_thinks: bool
    ) -> list[float | str | None]:
        """Return for each question the log-probability that the answer begins with `word`.

        The baseline P(True) uses this.

        Returns:
            For each question, the log-probability. If the model gave none, the entry is a short
            string that names the reason. If the request failed, the entry is None.
        """

    def short_responses(
        self,
        setup: Setup,
        conversations: Sequence[Sequence[Turn]],
        budget: int,
        *,
        normally_thinks: bool,
    ) -> list[str | None]:
        """Return the model's greedy answer to each conversation.

        A conversation lists the user's and the model's turns, alternating.

        Returns:
            Each answer, cut to the whole words that fit in `budget` tokens, so possibly empty.
            None where a request failed.
        """


@dataclass(frozen=True)
class NewRunContents:
    """What a source adds to a newly created run folder."""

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
    """The key in `--model_args` that names the model, as in `pretrained=gpt2`."""
    is_import = False
    """Whether the answers come from saved files, so that progress messages say "Importing"."""
    model: str
    """The model's name."""
    engine: BackendInfo
    """The run's setting `engine`: this source's name, and its options that change the answers."""
    seed: int | None = None
    """The run's seed, or None if the source's own arguments give none."""
    budget: int | None = None
    """The budget for a built-in task that sets none: the model argument `max_gen_toks`, or None."""
    root: Path | None = None
    """The folder that holds the run folders, or None until `set_runs_folder` is called.

    A source looks there for what an earlier run chose, such as its budget, so that it can resume
    that run with the same settings.
    """

    @classmethod
    def from_args(cls, **model_args: Any) -> "Source":
        """Build the source. A subclass can override this to return a wrapper around the source."""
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
        """Yield each request with its trace as soon as it has one.

        A request that gets no trace, for example because memory ran out, is left out.
        """

    def setup_for(self, tasks: Sequence[TaskItems], gen_kwargs: Json, system: str | None) -> Setup:
        """Return the setup for these tasks. Override this if the budget depends on the items."""
        return self.setup(gen_kwargs, system)

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings. Two runs with equal settings count as the same run.

        This default has no basis, because a basis needs the model's weights.
        """
        prompt = PromptSettings(format=setup.form, system=setup.system)
        return RunSettings(
            engine=self.engine, prompt=prompt, generation=setup.generation, basis=NO_BASIS
        )

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:  # noqa: B027
        """Validate one task's requests, so that errors are raised before any work is done."""

    @property
    def reuse_policy(self) -> ReusePolicy:
        """The policy that decides which stored work this source can reuse."""
        return ReusePolicy()

    def new_run_contents(self, settings: RunSettings) -> NewRunContents:
        """Return what a new run folder stores besides its settings. Never include a secret."""
        return NewRunContents()

    def resume(self, run: Run, setup: Setup) -> None:  # noqa: B027
        """Take over the state that the run has stored, such as its basis, before adding answers.

        This is also called for a new run, once its folder has been created.
        """

    def refresh(self) -> None:  # noqa: B027
        """Drop what is cached about the model if its weights have changed, as after training."""

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple["Source", Setup]:
        """Return the source and setup of a stored run, so that its model can be asked again.

        By default, the result is a `LocalSource` with the model's weights, even if the run's
        answers came from another source, such as saved files.

        `changes` are model arguments that override the stored ones. They may give the model's new
        location, for example, but must not select a different model.
        """
        local_source_class = source_class("hf")  # `LocalSource`, which has its own `reopen`.
        return local_source_class.reopen(run, changes)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Return what was detected about the model, as labelled lines for the terminal."""
        return {"model": self.model, "sampling": setup.generation.sampling_text()}

    def assumes_no_thinking(self, setup: Setup) -> bool:
        """Return whether the source assumes, without being told, that the model does not think.

        If so, an answer with thinking proves the assumption wrong, and stops the run with an error.
        """
        return False

    def why_missing(self) -> str:
        """Return a hint on why `answer` gave no trace for some requests, and how to fix that."""
        return "if memory ran out, free some, or spread the model with parallelize=True"

    @property
    def follow_ups(self) -> FollowUpAnswerer:
        """The object that answers the baselines' follow-up questions. The default raises."""
        raise UspaceError(f"The source {self.engine.name} cannot be asked about an answer.")


def requests_to_check(task: TaskItems) -> list[AnswerRequest]:
    """Return a request for each item, to pass to `Source.check`. The seed 0 is a placeholder."""
    return [AnswerRequest(item, task.name, seed=0) for item in task.items]


def source_class(name: str) -> type[Source]:
    """Import and return the class of the source with this name.

    A name that is not in `SOURCES` falls back to "hf", the source with local weights. A run of
    imported answers has such a name. `uspace score` must ask that run's model new questions, which
    needs the weights and not the imported files.
    """
    # Fail with a clear message if the installed lm-eval lacks any of the internals that we use.
    require_lm_eval_names(LM_EVAL_NAMES_FOR_TASKS)
    module_and_class = SOURCES.get(name, SOURCES["hf"])
    cls: type[Source] = resolve_name(f"{__package__}.{module_and_class}")
    return cls


def open_source(name: str, /, **model_args: Any) -> Source:
    """Build the source of `--model uspace-NAME` from the arguments that `lm_eval` would take."""
    source_args = {key: value for key, value in model_args.items() if key not in _RUN_ARGS}
    return source_class(name).from_args(**source_args)
