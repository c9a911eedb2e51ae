"""A source that takes answers from a server or from saved files, and replays them on local weights.

`ReplayedSource` wraps another source, called the *back end*, which provides the completions. The
replay computes all signals of each completion, including those that the back end cannot provide.
The weights are recorded in the run's settings.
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
    """Replays a back end's answers. The base class `Source` documents the methods in full."""

    def __init__(self, backend: CompletionSource, recorder: Recorder) -> None:
        self.backend = backend
        self.recorder = recorder
        self.model = recorder.spec.name
        self.engine = backend.engine  # The back end's name and options, for the run's settings.
        self.budget = backend.budget  # The model argument `max_gen_toks`, or None.

    def set_runs_folder(self, root: Path) -> None:
        """Tell the back end where its runs are."""
        self.backend.set_runs_folder(root)

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the back end's setup, and add the stop tokens from the local model's files."""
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

        # The back end fetches the completions, and calls `replay` to turn them into traces.
        return self.backend.answer_from_completions(replay, setup, requests, monitor)

    def replayer(self, setup: Setup) -> Replayer:
        """Return a new replayer for answers under this setup."""
        reader = self.backend.reader_for(setup)  # Splits a completion into thinking and answer.
        return Replayer(self.recorder, setup, reader, self.backend.engine.trust_template)

    @property
    def reuse_policy(self) -> ReusePolicy:
        """The back end's rules for which stored answers a new run may reuse."""
        return self.backend.reuse_policy

    def resume(self, run: Run, setup: Setup) -> None:
        """Prepare the weights and the back end to add answers to this run."""
        super().resume(run, setup)
        self.backend.resume(run, setup)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Return the back end's facts for the terminal, by heading, plus the local model's name."""
        return self.backend.facts(setup) | {"replay": self.model}

    def why_missing(self) -> str:
        """Return the back end's hint on why some requests got no answer."""
        return self.backend.why_missing()
