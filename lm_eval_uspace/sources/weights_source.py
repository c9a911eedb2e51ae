"""The base class of the sources that load the model's weights locally.

These sources generate answers with our decode loop or with vLLM, or replay answers that came from a
server or a file. Each has a `Recorder`, which holds the weights and computes every signal.

This module does not import torch, so a command can check `isinstance(source, WeightsSource)`
without waiting for that slow import.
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
    """Holds the weights, and loads them when a computation first needs them."""

    def settings(self, setup: Setup) -> RunSettings:
        """Return the run's settings, which identify the weights, chat template, basis and block."""
        # Despite its name, `self.engine` only holds this source's name and options.
        return self.recorder.settings(setup, self.engine)

    def new_run_contents(self, settings: RunSettings) -> NewRunContents:
        """Return what a new run folder stores: the basis, and facts about the model and machine.

        If the run uses a basis, this call may first have to fit the lens.
        """
        basis = self.recorder.make_basis() if settings.has_basis else None
        return NewRunContents(
            basis=basis.matrix.numpy() if basis else None,
            provenance=self.recorder.provenance(),
            # `basis.about` is a JSON record of how the basis was made, such as its block and words.
            manifest={"lens": basis.about if basis else None, **self.args_for_manifest()},
        )

    def args_for_manifest(self) -> Json:
        """Return the manifest entries that a later command needs to load the same model."""
        model_spec = self.recorder.spec  # The parsed `--model_args`.
        return {"model_args": model_spec.args_for_manifest()}

    def resume(self, run: Run, setup: Setup) -> None:
        """Use the run's stored basis, so that old and new coordinates are comparable."""
        self.recorder.basis = run.basis

    def refresh(self) -> None:
        """Drop the loaded weights and basis if the user trained the model or replaced its files."""
        self.recorder.refresh()

    @property
    def follow_ups(self) -> FollowUpAnswerer:
        """The object that answers the baselines' follow-up prompts, such as "Is this answer true?".

        It always uses the local weights, even if the run's answers came from vLLM or a server.
        """
        from lm_eval_uspace.sources.local_follow_ups import LocalFollowUpAnswerer  # It loads torch.

        return LocalFollowUpAnswerer(self.recorder)
