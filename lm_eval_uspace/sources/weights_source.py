"""The base class of the sources that have the model's weights at hand.

These are our decode loop, vLLM, and the replay of a server's or a file's answers. Their `Recorder`
holds the weights and computes every signal. This module does not load torch, so that a command
can tell such a source from others without waiting for that.
"""

from typing import TYPE_CHECKING

from lm_eval_uspace.sources.source import FollowUpAnswerer, NewRunContents, Source
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import RunSettings, Setup
from lm_eval_uspace.utils.files import Json

if TYPE_CHECKING:
    from lm_eval_uspace.sources.recorder import Recorder


class WeightsSource(Source):
    """A source with local weights. The methods that `Source` declares are documented there."""

    recorder: "Recorder"
    """The weights. They are loaded when a computation first needs them."""

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings, with the weights, the chat template, the basis and block."""
        return self.recorder.settings(setup, self.engine)

    def new_run_contents(self, settings: RunSettings) -> NewRunContents:
        """Return the basis, which may have to be fitted first, and how to load the model again."""
        basis = self.recorder.make_basis() if settings.has_basis else None
        return NewRunContents(
            basis=basis.matrix.numpy() if basis else None,
            provenance=self.recorder.provenance(),
            # The key "lens" records how the basis was made from the lens.
            manifest={"lens": basis.about if basis else None, **self.args_for_manifest()},
        )

    def args_for_manifest(self) -> Json:
        """Return the manifest's fields with the arguments that open the model again."""
        return {"model_args": self.recorder.spec.args_for_manifest()}

    def resume(self, run: Run, setup: Setup) -> None:
        """Use the run's stored basis from now on, so that all its traces are measured alike."""
        self.recorder.basis = run.basis

    def refresh(self) -> None:
        """Drop the loaded weights and their basis if the model has been trained or overwritten."""
        self.recorder.refresh()

    @property
    def follow_ups(self) -> FollowUpAnswerer:
        """What answers the baselines' further prompts, such as "Is this answer true?".

        That is always the local weights, even if the run's own answers came from vLLM or a server.
        """
        from lm_eval_uspace.sources.local_follow_ups import LocalFollowUpAnswerer  # It loads torch.

        return LocalFollowUpAnswerer(self.recorder)
