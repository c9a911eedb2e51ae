"""Our own decode loop, in this process. It records the signals of the tokens that it makes."""

from collections.abc import Iterator, Sequence
from typing import Any

from transformers import PreTrainedModel

from lm_eval_uspace.files import Json
from lm_eval_uspace.model.engine.decode import Decoder
from lm_eval_uspace.model.engine.job import Job
from lm_eval_uspace.model.engine.self_test import choose_mode, choose_page
from lm_eval_uspace.model.loading import LOADING_ARGS, refuse_unsupported
from lm_eval_uspace.model.options import OUR_ARGS, refuse_unknown
from lm_eval_uspace.model.sampling import Sampling
from lm_eval_uspace.model.spec import ModelSpec
from lm_eval_uspace.sources.source import Backend, Weights
from lm_eval_uspace.sources.watch import Watch


class Local(Backend):
    name = "hf"

    def __init__(self, pretrained: str | PreTrainedModel, **args: Any) -> None:
        refuse_unsupported(args)
        known = {*OUR_ARGS, *LOADING_ARGS}
        if set(args) - known:
            # As with `hf`, any other key overrides the model's config.
            config = ModelSpec(pretrained, **{k: args[k] for k in known & set(args)}).config
            refuse_unknown(args, known | set(config.to_dict()), "--model_args")
        self.spec = ModelSpec(pretrained, **args)

    def generate(
        self, jobs: Sequence[Job], sampling: Sampling, watch: Watch, weights: Weights
    ) -> Iterator[Job]:
        choose_mode(network := weights.network)
        page = choose_page(network, jobs)
        decoder = Decoder(network, jobs, sampling, watch.add_tokens, page=page, padded_first=True)
        with watch:
            for job in decoder.run():
                watch.see(job)
                if job.stash and not job.recorded:  # It was continued, and waits for a replay.
                    job.stash.write({"tokens": job.tokens})
                yield job


class Given(Local):
    """The weights that replay answers from a server or a file. They also draw further samples."""

    def __init__(self, pretrained: str | PreTrainedModel, engine: Json, **args: Any) -> None:
        super().__init__(pretrained, **args)
        self.engine, self.name = engine, engine["name"]

    def settings(self) -> Json:
        return self.engine

    def manifest_fields(self) -> Json:
        return super().manifest_fields() | {f"{self.name}_args": {"engine": self.engine}}
