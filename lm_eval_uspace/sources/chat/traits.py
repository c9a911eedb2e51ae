"""A server's traits (which request fields it supports), and the fields to send it as a result.

`ServerProbe` finds the traits, and a run's manifest stores them. The aim is that the server
samples exactly as the run's settings say, or else that the settings record where it does not.
"""

from dataclasses import dataclass, field
from pathlib import Path

from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.store.settings import GenerationSettings, Sampling
from lm_eval_uspace.utils.files import Json

THINKING_SWITCHES: dict[str, dict[bool, Json]] = {
    "template": {
        True: {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
        False: {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    },
    "effort": {True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}},
    "thinking": {
        True: {"thinking": {"type": "enabled"}},
        False: {"thinking": {"type": "disabled"}},
    },
}
"""The ways in which servers switch thinking, each with its fields for on (True) and off (False)."""
CONTINUE_MESSAGE_FIELDS: Json = {"continue_final_message": True, "add_generation_prompt": False}
"""The fields that ask vLLM and others to go on from the last message, which is the model's own."""
# The options that keep the unlikely tokens from being sampled.
_CUT_OFFS = ("top_p", "top_k", "min_p")
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")


@dataclass(frozen=True)
class ServerTraits:
    """What probing found out about a server. Manifests store these fields under these names."""

    thinks: bool = False
    """Whether its model thinks before it answers."""
    budget_field: str = "max_tokens"
    """The request field in which it takes the budget."""
    neutral: Json | None = None
    """The fields that it takes to turn sampling options off, such as a penalty of 0.

    None if it has not been probed.
    """
    refused: list[str] = field(default_factory=list)
    """The fields that it answers with an error."""
    ignored: list[str] = field(default_factory=list)
    """The fields that it takes, but does not follow."""
    switch: str | None = None
    """Which of `THINKING_SWITCHES` it takes, where the user asked for thinking or for none."""
    why_no_logprobs: str | None = None
    """Why its log-probabilities are missing or incomplete, if they are."""
    max_top_logprobs: int | None = None
    """The largest `top_logprobs` that it takes, where that is less than the run asks for."""

    @property
    def was_probed(self) -> bool:
        """False if the server refused every probe, or the run is from before we probed servers."""
        return self.neutral is not None

    def request_fields(self, thinking: bool | None) -> Json | None:
        """Return the neutral values and the switch for thinking, or None if it was not probed."""
        if self.neutral is None:
            return None
        return self.neutral | self.switch_fields(thinking)

    def switch_fields(self, thinking: bool | None) -> Json:
        """Return the fields that turn the thinking on or off, or {} if no switch was found."""
        return THINKING_SWITCHES[self.switch][bool(thinking)] if self.switch else {}

    def servers_own(self, sampling: Sampling) -> list[str] | None:
        """Return the sampling options for which the server uses its own value, and not ours.

        These are the options that it refuses or ignores. None if there are none.
        """
        uncontrolled = set(self.refused) | set(self.ignored)
        # llama.cpp calls the repetition penalty `repeat_penalty`. If the server follows that name,
        # it does not matter whether it follows the other.
        if "repeat_penalty" not in uncontrolled:
            uncontrolled.discard("repetition_penalty")
        is_greedy = not sampling.temperature and "temperature" not in uncontrolled
        if is_greedy:
            uncontrolled -= set(_CUT_OFFS)  # No cut-off changes the likeliest token.
        names = [name for name in ("temperature", *_CUT_OFFS, *_PENALTIES) if name in uncontrolled]
        return names or None

    def fields(self, generation: GenerationSettings, budget: int, more: Json) -> Json:
        """Return a request's fields, without any that the server refuses. `more` overrides ours."""
        sampling = {"temperature": generation.temperature, "top_p": generation.top_p}
        if generation.top_k:
            sampling["top_k"] = generation.top_k
        merged = merged_fields(
            {self.budget_field: budget}, generation.request_fields or {}, sampling, more
        )
        return self.without_refused(merged)

    def without_refused(self, fields: Json) -> Json:
        """Return the fields without any that the server refuses, and within its limit."""
        accepted = {name: value for name, value in fields.items() if name not in self.refused}
        if self.max_top_logprobs and "top_logprobs" in accepted:
            accepted["top_logprobs"] = min(accepted["top_logprobs"], self.max_top_logprobs)
        return accepted


def merged_fields(*parts: Json) -> Json:
    """Merge dicts of request fields. Later parts win, and a value of None is skipped.

    The dicts under `chat_template_kwargs` are merged key by key.
    """
    merged: Json = {}
    for part in parts:
        for name, value in part.items():
            if value is None:
                continue
            if name == "chat_template_kwargs":
                value = {**merged.get(name, {}), **(value or {})}
            merged[name] = value
    return merged


def find_usable_run(root: Path | None, engine: ServerSettings) -> Run | None:
    """Return a run under `root` that asked a server with these options and got a usable answer."""
    if not root:
        return None
    for run in runs_in(root):
        stored = run.settings.engine
        if not isinstance(stored, ServerSettings):
            continue
        # `diff` lists the options that differ. `trust_template` concerns only the replay, so it is
        # made equal first. A trace has a `failure_status` if it holds no answer to grade.
        is_asked_alike = not diff(engine, stored.with_changes(trust_template=engine.trust_template))
        if is_asked_alike and any(not trace.failure_status for trace in run.traces()):
            return run
    return None
