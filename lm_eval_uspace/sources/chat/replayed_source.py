"""The wrapper that adds local weights to a server or to saved files.

The wrapped source, its *back end*, gets the completions as it always does. The wrapper replays
them on the weights, which gives every signal, and adds the weights to the run's settings.
"""

from collections.abc import Sequence
from pathlib import Path

from lm_eval_uspace.sources.chat.replay import Replayer
from lm_eval_uspace.sources.chat.source import CompletionSource, RequestCompletions
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.recorder import Recorder
from lm_eval_uspace.sources.source import AnswerRequest, RequestTraces, ReusePolicy
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.files import Json


class ReplayedSource(WeightsSource):
    """A source that replays another's answers. `Source` documents the methods."""

    def __init__(self, backend: CompletionSource, recorder: Recorder) -> None:
        self.backend = backend
        self.recorder = recorder
        self.model = recorder.spec.name
        self.engine = backend.engine  # The back end's name and options, for the run's settings.
        self.budget = backend.budget

    def set_runs_folder(self, root: Path) -> None:
        """Tell the back end where its runs are."""
        self.backend.set_runs_folder(root)

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the back end's setup with the stop tokens, which only the weights' files know."""
        setup = self.backend.setup(gen_kwargs, system)
        return setup.with_generation(stop_tokens=self.recorder.stop_tokens(system))

    def check(self, setup: Setup, requests: Sequence[AnswerRequest]) -> None:
        """Raise any error that the back end finds in the requests."""
        self.backend.check(setup, requests)

    def answer(
        self, setup: Setup, requests: Sequence[AnswerRequest], monitor: GenerationMonitor
    ) -> RequestTraces:
        """Yield each request with the replayed trace of the back end's completion."""

        def replay(completions: RequestCompletions) -> RequestTraces:
            return self.replayer(setup).traces(completions)

        return self.backend.answer_from_completions(replay, setup, requests, monitor)

    def replayer(self, setup: Setup) -> Replayer:
        """Return a new replayer for answers under this setup."""
        reader = self.backend.reader_for(setup)
        # With `trust_template`, the user vouches that our chat template is the original one.
        return Replayer(self.recorder, setup, reader, self.backend.engine.trust_template)

    @property
    def reuse_policy(self) -> ReusePolicy:
        """The back end's policy, since the back end is what stores the completions."""
        return self.backend.reuse_policy

    def resume(self, run: Run, setup: Setup) -> None:
        """Prepare the weights and the back end to add answers to this run."""
        super().resume(run, setup)
        self.backend.resume(run, setup)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Describe the back end, and name the weights."""
        return self.backend.facts(setup) | {"replay": self.model}

    def why_missing(self) -> str:
        """Return why some requests got no answer, as the back end explains it.

        If no request failed there, its default message blames a lack of memory, which is the one
        way in which a replay loses an answer.
        """
        return self.backend.why_missing()
