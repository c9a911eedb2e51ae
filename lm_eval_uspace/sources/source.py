"""What every source of tokens has in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Protocol

from lm_eval_uspace.files import Json
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.sampling import Sampling
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.watch import Watch

if TYPE_CHECKING:
    from lm_eval_uspace.model.engine.network import Network


class Weights(Protocol):
    """The recorder's own copy of the model, which a back end may use or ask to have freed."""

    @property
    def network(self) -> "Network": ...

    def unload(self) -> None: ...


class Backend(ABC):
    """Built from `pretrained` and the other `--model_args`, which it checks at once."""

    name: str
    spec: ModelSpec
    has_own_limit = False
    """Whether the spec's `max_length` is only how much memory the back end is to plan for."""
    seed: int | None = None
    """The run's seed, where the back end's own arguments give one."""

    def settings(self) -> Json:
        """What of this back end changes the tokens. It goes into a run's fingerprint."""
        return {"name": self.name}

    def older_settings(self) -> Json:
        """As release 0.1 had them, whose folders must still resume."""
        return self.settings()

    def manifest_fields(self) -> Json:
        """`model_args`, and its own as `<name>_args`, for opening the run again. No credentials."""
        return {"model_args": self.spec.saved_args()}

    def proven_fields(self) -> Json:
        """Those that the manifest gets only once they have been seen to work."""
        return {}

    @abstractmethod
    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, watch: Watch, weights: Weights
    ) -> Iterator[Job]:
        """Yield each job once it has ended, and leave out one that failed.

        The recorder replays those that are not yet `recorded`. `watch` must see each job.
        """
