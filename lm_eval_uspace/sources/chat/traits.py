"""A server's traits (which request fields it supports), and the fields to send it as a result.

`ServerProbe` finds the traits by sending trial requests, and a run's manifest stores them. They are
used to make the server sample as the run's settings say, as far as the server allows.
"""

from dataclasses import dataclass, field
from pathlib import Path

from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.store.settings import GenerationSettings, Sampling
from lm_eval_uspace.utils.files import Json

THINKING_SWITCHES: dict[str, dict[bool, Json]] = {
    # Chat templates differ in which of these two names they read, so both are sent.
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
"""The *switches* by which different servers turn a model's thinking on and off.

Each switch has the request fields for on (True) and for off (False).
"""
CONTINUE_MESSAGE_FIELDS: Json = {"continue_final_message": True, "add_generation_prompt": False}
"""The fields that make a server such as vLLM continue the last assistant message."""
# The options that keep the unlikely tokens from being sampled.
_CUT_OFFS = ("top_p", "top_k", "min_p")
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")


@dataclass(frozen=True)
class ServerTraits:
    """What probing found out about a server. Manifests store these fields under these names."""

    thinks: bool = False
    """Whether the server's model thinks before it answers."""
    budget_field: str = "max_tokens"
    """The name of the request field for the budget."""
    neutral: Json | None = None
    """Request fields that turn unwanted sampling options off, such as `{"presence_penalty": 0}`.

    Only the fields that the server accepts are included. None if the server has not been probed.
    """
    refused: list[str] = field(default_factory=list)
    """The request fields that the server rejects with an error."""
    ignored: list[str] = field(default_factory=list)
    """The request fields that the server accepts, but does not apply."""
    switch: str | None = None
    """The key in `THINKING_SWITCHES` of the switch that works on this server.

    None if no switch works, or if the user did not ask to turn the thinking on or off.
    """
    why_no_logprobs: str | None = None
    """Why the server's log-probabilities are missing or incomplete. None if they are complete."""
    max_top_logprobs: int | None = None
    """The server's limit on `top_logprobs`. It is set only if the run asks for more than that."""

    @property
    def was_probed(self) -> bool:
        """Whether probing worked. False if the server refused all probes, or none were sent."""
        return self.neutral is not None

    def request_fields(self, thinking: bool | None) -> Json | None:
        """Return the value for a new run's setting `GenerationSettings.request_fields`.

        It holds the `neutral` fields and the thinking switch, or is None for an unprobed server.
        """
        if self.neutral is None:
            return None
        return self.neutral | self.switch_fields(thinking)

    def switch_fields(self, thinking: bool | None) -> Json:
        """Return the fields that turn the thinking on or off, or {} if there is no `switch`.

        `thinking` is None if the user asked for neither, and then `switch` is None too.
        """
        return THINKING_SWITCHES[self.switch][bool(thinking)] if self.switch else {}

    def servers_own(self, sampling: Sampling) -> list[str] | None:
        """Return the value for a new run's setting `GenerationSettings.servers_own`.

        It lists the sampling options that keep the *server's own* value, because the server refuses
        or ignores ours. A greedy run's cut-offs are not listed. An empty list becomes None.
        """
        uncontrolled = set(self.refused) | set(self.ignored)
        # The repetition penalty is sent under two names: `repetition_penalty`, and llama.cpp's
        # `repeat_penalty`. It is uncontrolled only if both names are.
        both_names_uncontrolled = {"repetition_penalty", "repeat_penalty"} <= uncontrolled
        if not both_names_uncontrolled:
            uncontrolled.discard("repetition_penalty")
        is_greedy = not sampling.temperature and "temperature" not in uncontrolled
        if is_greedy:
            uncontrolled -= set(_CUT_OFFS)  # No cut-off changes the likeliest token.
        names = [name for name in ("temperature", *_CUT_OFFS, *_PENALTIES) if name in uncontrolled]
        return names or None

    def fields(self, generation: GenerationSettings, budget: int, more: Json) -> Json:
        """Build the fields of one request, from a run's stored settings and a budget.

        Fields that the server refuses are left out.

        Args:
            generation: The run's settings for generating.
            budget: The most tokens to generate.
            more: Further request fields, which override all the others.
        """
        neutral_and_switch = generation.request_fields or {}
        sampling = {"temperature": generation.temperature, "top_p": generation.top_p}
        if generation.top_k:  # 0 means that the option is off.
            sampling["top_k"] = generation.top_k
        merged = merged_fields({self.budget_field: budget}, neutral_and_switch, sampling, more)
        return self.restrict_to_accepted(merged)

    def restrict_to_accepted(self, fields: Json) -> Json:
        """Drop the fields that the server refuses, and cap `top_logprobs` at the server's limit."""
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


def find_run_with_reusable_traits(root: Path | None, engine: ServerSettings) -> Run | None:
    """Return an earlier run whose stored traits can be reused, or None if there is no such run.

    The run must have the same server options. It must also have at least one answer that can be
    graded, since nothing else shows that its traits work.

    Args:
        root: The folder that holds the run folders, or None if there is no folder to search.
        engine: The new run's setting `engine`, which holds its server options.
    """
    if not root:
        return None
    for run in runs_in(root):
        stored = run.settings.engine
        if not isinstance(stored, ServerSettings):
            continue
        # The runs may differ in `trust_template`, which affects the replay but not the requests.
        comparable = stored.with_changes(trust_template=engine.trust_template)
        if diff(engine, comparable):
            continue
        # A trace has a `failure_status` if it holds no answer to grade.
        if any(not trace.failure_status for trace in run.traces()):
            return run
    return None
