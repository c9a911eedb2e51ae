"""What one server takes and does, and the request that gets our settings applied there."""

from dataclasses import dataclass, field
from pathlib import Path

from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.settings import BackendInfo, GenerationSettings, Sampling
from lm_eval_uspace.utils.files import Json

NEUTRAL: Json = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1.0,
    "repeat_penalty": 1.0,  # llama.cpp's name for it.
    "top_k": -1,
    "min_p": 0.0,
    # llama.cpp would apply the temperature last, and so cut another distribution than we do.
    "samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"],
}
"""A server fills in what a request leaves out, often from the model's generation_config.json."""
SWITCHES: dict[str, dict[bool, Json]] = {
    "template": {
        on: {"chat_template_kwargs": {"enable_thinking": on, "thinking": on}}
        for on in (True, False)
    },
    "effort": {True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}},
    "thinking": {
        True: {"thinking": {"type": "enabled"}},
        False: {"thinking": {"type": "disabled"}},
    },
}
"""The ways in which servers turn thinking on and off, each with its fields for both."""
_OF_SAMPLING = ("top_p", "top_k", "min_p")


@dataclass(frozen=True)
class ServerTraits:
    """What a few short requests found. Manifests store these fields, so they are a format."""

    thinks: bool = False
    budget_field: str = "max_tokens"
    neutral: Json | None = None
    """The neutral values that it takes. None for a run that was begun without sending any."""
    refused: list[str] = field(default_factory=list)
    """The fields that it answers with an error."""
    ignored: list[str] = field(default_factory=list)
    """The fields that it takes, but does not follow."""
    switch: str | None = None
    """Which of `SWITCHES` it takes, where the user asked for thinking or for none."""
    why_no_logprobs: str | None = None

    def request_fields(self, thinking: bool | None) -> Json | None:
        """As `GenerationSettings.request_fields`."""
        if self.neutral is None:
            return None
        return self.neutral | (SWITCHES[self.switch][bool(thinking)] if self.switch else {})

    def servers_own(self, sampling: Sampling) -> list[str] | None:
        """As `GenerationSettings.servers_own`."""
        lost = {*self.refused, *self.ignored}
        if not {"repetition_penalty", "repeat_penalty"} <= lost:
            lost.discard("repetition_penalty")
        if not sampling.temperature and "temperature" not in lost:
            lost -= set(_OF_SAMPLING)  # No cut-off changes the likeliest token.
        names = ("temperature", *_OF_SAMPLING, *(name for name in NEUTRAL if "penalty" in name))
        return [name for name in names if name in lost and name != "repeat_penalty"] or None

    def fields(self, generation: GenerationSettings, budget: int, more: Json) -> Json:
        """A request's fields, in this server's words. `more` are added last."""
        sampling = {"temperature": generation.temperature, "top_p": generation.top_p}
        if generation.top_k:
            sampling["top_k"] = generation.top_k
        merged = merged_fields(
            {self.budget_field: budget}, generation.request_fields or {}, sampling, more
        )
        return {name: value for name, value in merged.items() if name not in self.refused}


def merged_fields(*parts: Json) -> Json:
    """Later parts win, and None is no value. The template's arguments merge one by one."""
    merged = {name: value for part in parts for name, value in part.items() if value is not None}
    if "chat_template_kwargs" in merged:
        each = (part.get("chat_template_kwargs") or {} for part in parts)
        merged["chat_template_kwargs"] = {k: v for one in each for k, v in one.items()}
    return merged


def usable_run(root: Path | None, engine: BackendInfo) -> Run | None:
    """A run under `root` that asked a server in this way, and got a usable answer."""
    trust = {"trust_template": None}
    for run in runs_in(root) if root else ():
        theirs = run.settings.engine
        is_alike = (
            theirs and theirs.name == "api" and theirs.options | trust == engine.options | trust
        )
        if is_alike and any(not trace.fault for trace in run.traces()):
            return run
    return None
