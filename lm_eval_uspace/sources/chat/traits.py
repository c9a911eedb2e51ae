"""Record what a server supports (its *traits*), and build requests that suit it.

`ServerProbe` finds the traits by sending trial requests, and a run's manifest stores the result.

A *field* is an entry in a request's JSON body, such as `temperature`. A server fills in its own
default for a field that is left out. To turn a sampling option off, we therefore send its *neutral*
value, such as a penalty of 0.
"""

from dataclasses import dataclass, field
from pathlib import Path

from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.run import Run, runs_in
from lm_eval_uspace.store.schema import diff
from lm_eval_uspace.store.settings import GenerationSettings, Sampling
from lm_eval_uspace.utils.files import Json

# The ways in which different servers turn a model's thinking on and off, called *switches*.
# `THINKING_SWITCHES[switch_name][True]` has the fields for on, and `[False]` has those for off.
THINKING_SWITCHES: dict[str, dict[bool, Json]] = {
    "template": {
        # Some chat templates read `enable_thinking` and others read `thinking`, so both are sent.
        True: {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
        False: {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
    },
    "effort": {True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}},
    "thinking": {
        True: {"thinking": {"type": "enabled"}},
        False: {"thinking": {"type": "disabled"}},
    },
}

# These fields make a server such as vLLM continue the last assistant message, not start a new one.
CONTINUE_MESSAGE_FIELDS: Json = {"continue_final_message": True, "add_generation_prompt": False}

# The sampling options that keep unlikely tokens from being sampled.
_CUT_OFFS = ("top_p", "top_k", "min_p")
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")


@dataclass(frozen=True)
class ServerTraits:
    """What probing found out about a server. The attributes' names are keys in stored manifests."""

    thinks: bool = False
    """Whether the server's model thinks before it answers."""
    budget_field: str = "max_tokens"
    """The name of the field for the budget."""
    neutral: Json | None = None
    """The neutral values that the server accepts, by field, such as `{"presence_penalty": 0}`.

    They turn off top-k, min-p and the penalties. None if no trial request was sent or accepted.
    """
    refused: list[str] = field(default_factory=list)
    """The names of the fields that the server refuses with an error."""
    ignored: list[str] = field(default_factory=list)
    """The names of the fields that the server accepts, but does not apply."""
    switch: str | None = None
    """The name of the switch to use, which is a key of `THINKING_SWITCHES`.

    None if the probe found no switch, or did not look for one because the user left the thinking at
    the server's default.
    """
    why_no_logprobs: str | None = None
    """Why the server's log-probabilities are missing or incomplete. None if they are complete."""
    max_top_logprobs: int | None = None
    """The most alternatives that the server lists for a token, in the field `top_logprobs`.

    None unless this limit is lower than the number that the run asks for.
    """

    @property
    def was_probed(self) -> bool:
        """Whether the server was probed successfully, so that its accepted fields are known."""
        return self.neutral is not None

    def fields(self, generation: GenerationSettings, budget: int, overrides: Json) -> Json:
        """Build the fields of one request, restricted to what the server accepts.

        Args:
            generation: The run's settings for generating. They give the sampling, and also the
                neutral values and the switch's fields that the run has stored.
            budget: The most tokens to generate.
            overrides: Further fields. They are merged last, by `merged_fields`.
        """
        neutral_and_switch = generation.request_fields or {}
        sampling_fields = {"temperature": generation.temperature, "top_p": generation.top_p}
        if generation.top_k:  # 0 means off, which the neutral value of `top_k` already says.
            sampling_fields["top_k"] = generation.top_k
        budget_fields = {self.budget_field: budget}
        wanted = merged_fields(budget_fields, neutral_and_switch, sampling_fields, overrides)
        return self.restrict_to_accepted(wanted)

    def restrict_to_accepted(self, wanted: Json) -> Json:
        """Drop the fields that the server refuses, and cap `top_logprobs` at the server's limit."""
        accepted = {name: value for name, value in wanted.items() if name not in self.refused}
        if self.max_top_logprobs and "top_logprobs" in accepted:
            accepted["top_logprobs"] = min(accepted["top_logprobs"], self.max_top_logprobs)
        return accepted

    def switch_fields(self, thinking: bool | None) -> Json:
        """Return the fields that turn the thinking on or off, or {} if there is no `switch`.

        If there is a switch, `thinking` should be True or False.
        """
        if not self.switch:
            return {}
        return THINKING_SWITCHES[self.switch][bool(thinking)]

    def request_fields(self, thinking: bool | None) -> Json | None:
        """Return the neutral values and the switch's fields, or None unless `was_probed`.

        A new run stores the result as `GenerationSettings.request_fields`.
        """
        if self.neutral is None:
            return None
        return self.neutral | self.switch_fields(thinking)

    def servers_own(self, sampling: Sampling) -> list[str] | None:
        """Name the sampling options that keep the server's own value, or return None if none do.

        These are the options that the server refuses or ignores, such as `["top_k"]`. An option
        that cannot affect the answers is left out.
        """
        options = ["temperature", *_CUT_OFFS, *_PENALTIES]
        is_greedy = not sampling.temperature and self._applies("temperature")  # 0 means greedy.
        if is_greedy:
            options = ["temperature", *_PENALTIES]  # No cut-off changes the likeliest token.
        left_to_server = [option for option in options if not self._applies(option)]
        return left_to_server or None

    def _applies(self, option: str) -> bool:
        """Return whether the server applies our value of a sampling option, as far as we know."""
        field_names = {option}
        if option == "repetition_penalty":
            field_names.add("repeat_penalty")  # llama.cpp's name for it. Either name is enough.
        working_names = field_names - set(self.refused) - set(self.ignored)
        return bool(working_names)


def merged_fields(*parts: Json) -> Json:
    """Merge dicts of fields. A later value replaces an earlier one, unless the later one is None.

    No None is included in the result. The dicts under `chat_template_kwargs` are merged key by key.
    """
    merged: Json = {}
    for part in parts:
        for name, value in part.items():
            if value is None:
                continue
            if name == "chat_template_kwargs":
                earlier_kwargs = merged.get(name, {})
                later_kwargs = value or {}
                merged[name] = {**earlier_kwargs, **later_kwargs}
            else:
                merged[name] = value
    return merged


def find_run_with_reusable_traits(runs_folder: Path | None, settings: ServerSettings) -> Run | None:
    """Return an earlier run whose stored traits a new run can use, or None if there is none.

    The earlier run must have the same server settings. It must also have an answer that can be
    graded, since nothing else shows that requests built from its traits succeed.

    Args:
        runs_folder: The folder that holds the run folders, or None if there is none to search.
        settings: The new run's server settings, such as `model`, `thinking` and `top_logprobs`.
    """
    if not runs_folder:
        return None
    for run in runs_in(runs_folder):
        if _has_server_settings(run, settings) and _has_answer_to_grade(run):
            return run
    return None


def _has_server_settings(run: Run, settings: ServerSettings) -> bool:
    """Return whether a run has these server settings, ignoring `trust_template`.

    That setting concerns only the replay, and changes no request.
    """
    source_settings = run.settings.engine
    if not isinstance(source_settings, ServerSettings):
        return False
    with_same_trust = source_settings.with_changes(trust_template=settings.trust_template)
    differences = diff(settings, with_same_trust)
    return not differences


def _has_answer_to_grade(run: Run) -> bool:
    """Return whether the run has an answer that neither failed nor broke off."""
    return any(trace.failure_status is None for trace in run.traces())
