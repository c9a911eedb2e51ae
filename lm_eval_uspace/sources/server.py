"""The source behind `--model uspace-api`: a model on an OpenAI-style chat server.

`ServerSource` ties together several parts. `ServerProbe` finds out what the server supports (its
*traits*), `server_setup.py` chooses the sampling to suit the traits, `RequestBuilder` builds and
sends the requests, and `ServerAnswers` collects and stores the completions. With `replay=WEIGHTS`,
the source is wrapped in a `ReplayedSource`, which computes the signals by replaying the server's
answers on a local copy of the model's weights.
"""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

from lm_eval_uspace.model.options import CANNOT_STEER_MESSAGE, OPTION_NAMES, ModelOptions
from lm_eval_uspace.model.sampling import GEN_KWARGS_KEYS
from lm_eval_uspace.sources.chat.client import API_KEY_VARIABLE, CLIENT_ARGS, ChatClient
from lm_eval_uspace.sources.chat.completion_store import CompletionStore, record_server_in_manifest
from lm_eval_uspace.sources.chat.probe import ServerProbe
from lm_eval_uspace.sources.chat.reading import CompletionReader
from lm_eval_uspace.sources.chat.request_builder import RequestBuilder
from lm_eval_uspace.sources.chat.served_models import refuse_mixed_models
from lm_eval_uspace.sources.chat.source import CompletionSource, TraceMaker
from lm_eval_uspace.sources.chat.traits import (
    THINKING_SWITCHES,
    ServerTraits,
    find_run_with_reusable_traits,
)
from lm_eval_uspace.sources.monitor import GenerationMonitor
from lm_eval_uspace.sources.server_answers import CompletionReuse, ServerAnswers
from lm_eval_uspace.sources.server_setup import check_arguments, choose_server_generation
from lm_eval_uspace.sources.source import (
    AnswerRequest,
    FollowUpAnswerer,
    RequestTraces,
    ReusePolicy,
    Source,
)
from lm_eval_uspace.sources.weights_source import WeightsSource
from lm_eval_uspace.store import legacy
from lm_eval_uspace.store.backends import ServerSettings
from lm_eval_uspace.store.run import Run
from lm_eval_uspace.store.settings import Setup
from lm_eval_uspace.utils.console import OnceLogger
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.redaction import HIDDEN_PREFIX

# The settings that a server's run stores, such as `top_logprobs`.
_SETTING_NAMES = set(ServerSettings.model_fields)
# `OPTION_NAMES` lists the fields of `ModelOptions`. A server takes only two groups of them: those
# that are also stored settings, such as `thinking`, and the defaults for `--gen_kwargs`, such as
# `temperature`.
_STORED_OPTIONS = set(OPTION_NAMES) & _SETTING_NAMES
_GENERATION_OPTIONS = set(OPTION_NAMES) & set(GEN_KWARGS_KEYS)
# All keys of `--model_args` that a server takes. `CLIENT_ARGS`, such as `base_url`, configure the
# HTTP client. The setting `name` is always "api", so users cannot set it.
_ALL_SERVER_ARGS = {*CLIENT_ARGS, *_SETTING_NAMES, *_GENERATION_OPTIONS} - {"name"}
# lm-eval adds these arguments for every model, so they are accepted even without a replay.
_FROM_LM_EVAL = ("batch_size", "max_batch_size", "device", "trust_remote_code")
# The names under which lm-eval's own models take an API key, or HTTP headers that may hold one.
_KEY_ARGS = ("api_key", "key", "auth_token", "header")


class ServerSource(CompletionSource):
    """A source that asks a chat server. The methods that `Source` declares are documented there.

    Args:
        is_replayed: Whether a `ReplayedSource` wraps this one.
        **args: The model arguments that `_ALL_SERVER_ARGS` lists.
    """

    model_argument_name = "model"  # Users write `--model_args model=NAME`.
    engine: ServerSettings
    """The settings that shape the requests. Despite the name, our decode loop is not involved."""

    def __init__(self, *, is_replayed: bool = False, **args: Any) -> None:
        self.is_replayed = is_replayed
        self.server = ChatClient(**_pick(args, CLIENT_ARGS))
        self.model = self.server.model
        self.options = ModelOptions(**_pick(args, OPTION_NAMES))
        engine_args = _pick(args, _SETTING_NAMES)
        self.engine = ServerSettings.from_json(
            engine_args | {"model": self.model, "extra_body": self.server.extra_body}
        )
        # The reader splits a completion into thinking and answer. If one of these two options is
        # None, the reader detects its value in each completion.
        self.reader = CompletionReader.from_options(
            self.options.thinking, self.options.think_end_token
        )
        self.budget = self.options.max_gen_toks  # For a built-in task that sets no budget.
        self.log = OnceLogger(__name__)

    @classmethod
    def from_args(cls, replay: Any = None, **args: Any) -> Source:
        """Build the source, wrapped in a replay if `replay` names the model's weights.

        With `replay`, any argument that the server does not take, such as `dtype`, is used to load
        the weights. Without `replay`, such an argument raises an error.
        """
        _refuse_impossible_args(args)
        args = _with_enable_thinking_expanded(args)
        server_args = _pick(args, _ALL_SERVER_ARGS)
        other_args = {name: value for name, value in args.items() if name not in server_args}
        source = cls(is_replayed=replay is not None, **server_args)
        if replay is None:
            _refuse_weights_args(other_args, source.engine)
            return source

        # Imported here, since they load torch, which only a replay needs.
        from lm_eval_uspace.sources.chat.replayed_source import ReplayedSource
        from lm_eval_uspace.sources.recorder import Recorder

        shared_args = _pick(args, _STORED_OPTIONS)  # The local weights need these too.
        return ReplayedSource(source, Recorder(replay, **other_args, **shared_args))

    @classmethod
    def reopen(cls, run: Run, changes: Json) -> tuple[Source, Setup]:
        """Return a stored run's source and setup, so that the model can be asked again.

        `changes` holds the `--model_args` that the user gives now. If they include `base_url`, the
        source is that server. Without `base_url`, a replayed run generates with its local weights,
        and any other run raises an error. The server's address is never taken from the run folder:
        the folder may come from someone else, whose server must not get the user's requests.
        """
        stored = run.settings
        server_info = run.manifest["server"]
        if "base_url" not in changes:
            # A server's run has `weights` only if it was replayed. The base class loads them.
            if stored.weights:
                return super().reopen(run, changes)
            raise UspaceError(
                f"{run.path} was answered by a server. Name it again, with --model_args "
                "base_url=URL."
            )
        assert isinstance(stored.engine, ServerSettings)
        assert stored.generation  # It is None only in a run that generates no text.
        stored_model_args: Json = stored.engine.options
        new_client_args = {name: changes[name] for name in CLIENT_ARGS if name in changes}
        source = cls(is_replayed=bool(stored.weights), **(stored_model_args | new_client_args))
        # `extra_body` holds the user's additional request fields. The run stored any secret among
        # them as a placeholder that starts with `HIDDEN_PREFIX`, which the server would not accept.
        if HIDDEN_PREFIX in json.dumps(source.server.extra_body):
            raise UspaceError(
                f"{run.path} was asked with a key in extra_body, which is not stored. Give the "
                "same extra_body again, with all of --model_args as one JSON object."
            )
        # `traits` is a cached property. Setting it prevents a new probe of the server.
        source.traits = source._recorded_traits(run)
        # Refuse another `model` or `extra_body` than the run used. `ServerSettings` replaces
        # secrets with placeholders, so a secret that the user gave again causes no difference.
        if source.engine != stored.engine:
            raise UspaceError(
                f"{run.path} was answered by {stored.engine.model}, and model or extra_body in "
                "--model_args differs from what that run used. Drop them, or give the run's "
                "values."
            )
        # The form says how to send an item's prompt, such as "user" for one user turn of a chat.
        prompt_form = server_info["form"]
        setup = Setup(stored.generation, server_info["system"], prompt_form)
        if not stored.weights:
            return source, setup
        from lm_eval_uspace.sources.chat.replayed_source import ReplayedSource  # It loads torch.

        local_source, _ = super().reopen(run, changes)  # Only its recorder is needed.
        assert isinstance(local_source, WeightsSource)
        return ReplayedSource(source, local_source.recorder), setup

    @cached_property
    def traits(self) -> ServerTraits:
        """What the server supports, from a few probing requests.

        If an earlier run with the same settings got a usable answer, its recorded traits are used
        instead. A resumed run therefore sends the same requests as before.
        """
        runs_folder = self.root  # If this is None, no earlier run is found.
        earlier_run = find_run_with_reusable_traits(runs_folder, self.engine)
        if earlier_run:
            return self._recorded_traits(earlier_run)
        # `return_token_ids` asks for an answer's exact tokens. Some servers refuse this field, so
        # the probe tries it.
        probe = ServerProbe(self.server, self._common_fields() | {"return_token_ids": True})
        return probe.find_traits(self.reader.thinking, self.reader.marker)

    def _recorded_traits(self, run: Run) -> ServerTraits:
        """Return the traits in a run's manifest."""
        # Release 0.2 recorded no traits. `legacy` then falls back on the user's option `thinking`.
        return ServerTraits(**legacy.server_traits(run.manifest, self.options.thinking))

    def setup(self, gen_kwargs: Json, system: str | None = None) -> Setup:
        """Return the setup, with the defaults for a thinking model if the server's model thinks."""
        check_arguments(gen_kwargs, self.options)
        generation = choose_server_generation(
            gen_kwargs, self.options, self.traits, self.server.extra_body
        )
        return Setup(generation, system)

    def facts(self, setup: Setup) -> dict[str, str]:
        """Describe the server and what trial requests found out about it, for the terminal."""
        generation = setup.generation
        traits = self.traits
        thinking = "yes" if traits.thinks else "no"
        if traits.switch:
            # `traits.switch` names the way in which this server's thinking is turned on and off.
            fields_to_turn_on = THINKING_SWITCHES[traits.switch][True]
            thinking += f", asked for with {', '.join(fields_to_turn_on)}"
        if not traits.was_probed:  # For example, the server refused every probing request.
            thinking = f"taken as {thinking}, but not tried"
        logprobs = self._describe_logprobs(setup)

        # `traits.neutral` holds request fields that turn off the server's sampling defaults, such
        # as {"presence_penalty": 0}. It is None if the server was not probed.
        neutral = ", ".join(traits.neutral or ())
        budgets = [f"{tokens} tokens on {kind}" for kind, tokens in generation.budgets.items()]
        return {
            "model": f"{self.server.model} at {self.server.base_url}",
            "in flight": f"{self.server.num_concurrent} requests",
            "thinking": thinking,
            "sampling": generation.sampling_text(),
            "neutral values": neutral or "none sent, so the server's own penalties apply",
            "refused fields": ", ".join(traits.refused) or "none",
            "log-probabilities": logprobs,
            "budget": f"{', '.join(budgets)}, as {traits.budget_field}",
            "replay": "none; replay=WEIGHTS adds it",  # A `ReplayedSource` overwrites this entry.
        }

    def _describe_logprobs(self, setup: Setup) -> str:
        """Say which log-probabilities the server gives, or what is wrong with them."""
        why_not_raw = None
        is_check_command = self.root is None  # `uspace check` sets no folder for runs.
        if is_check_command:
            # Send trial requests to find out whether the log-probabilities are *raw*: not scaled by
            # the temperature. A run postpones this test until it requests answers.
            why_not_raw = self._requests.checks.why_logprobs_not_raw(setup.generation.sampling)

        if self.traits.why_no_logprobs:
            return self.traits.why_no_logprobs
        if not self.traits.was_probed:
            return "not tried"
        if why_not_raw:
            return why_not_raw
        if self.engine.top_logprobs is None:  # The requests ask for no log-probabilities.
            return "none"
        return "for every token, the thinking included"

    def resume(self, run: Run, setup: Setup) -> None:
        """Record the server in the manifest, and store completions in this run from now on."""
        refuse_mixed_models(run.cells())
        recorded = run.manifest.get("server", {})
        if recorded.get("base_url", self.server.base_url) != self.server.base_url:
            self.log.warning(
                f"{run.path} has answers from {recorded['base_url']}, and they are kept. If "
                f"{self.server.model} is another model at this address, choose another run_dir."
            )
        current = {
            "base_url": self.server.base_url,
            "system": setup.system,
            "form": setup.form,
            "traits": asdict(self.traits),
        }
        record_server_in_manifest(run, current)
        self._answers.store = CompletionStore(run)

    @property
    def reuse_policy(self) -> ReusePolicy:
        """The policy that takes completions from any run that sent the same request."""
        return CompletionReuse(self._answers)

    def answer_from_completions(
        self,
        make_traces: TraceMaker,
        setup: Setup,
        requests: Sequence[AnswerRequest],
        monitor: GenerationMonitor,
    ) -> RequestTraces:
        """Get each request's completion, from the store or the server, and yield its trace."""
        return self._answers.answer(make_traces, setup, requests, monitor)

    def why_missing(self) -> str:
        """Return why some requests got no answer, which is usually the server's latest error.

        If no request failed, then the replay must have failed. The base class's message, which
        suggests that memory ran out, is returned in that case.
        """
        return self.server.last_failure or super().why_missing()

    @property
    def follow_ups(self) -> FollowUpAnswerer:
        """The object that sends a baseline's true-or-false questions to the server."""
        return self._requests

    @cached_property
    def _answers(self) -> ServerAnswers:
        return ServerAnswers(self._requests, self.reader, is_replayed=self.is_replayed)

    @cached_property
    def _requests(self) -> RequestBuilder:
        """The request builder. It is made on first use, since it needs the server's traits."""
        return RequestBuilder(
            self.server,
            self._common_fields(),
            self.traits,
            thinking=self.reader.thinking,
            has_replay=self.is_replayed,
        )

    def _common_fields(self) -> Json:
        """Return the fields that every request has."""
        fields: Json = {}
        # `top_logprobs=None` requests no log-probabilities. `top_logprobs=0` requests the
        # log-probability of each generated token, but no alternative tokens.
        if self.engine.top_logprobs is not None:
            fields["logprobs"] = True
        if self.engine.top_logprobs:
            fields["top_logprobs"] = self.engine.top_logprobs
        if self.options.chat_template_args is not None:
            fields["chat_template_kwargs"] = dict(self.options.chat_template_args)
        return fields


def _refuse_impossible_args(args: Json) -> None:
    """Raise an `UspaceError` for a secret, or for an argument that a server can never take."""
    for name in _KEY_ARGS:
        if name in args:
            raise UspaceError(
                "lm-eval stores --model_args with its results, so they must not contain an API "
                f"key. Drop {name}, and set {API_KEY_VARIABLE}."
            )
    if "steer" in args:
        raise UspaceError(CANNOT_STEER_MESSAGE)
    if "pretrained" in args:
        raise UspaceError("Name the server's model with model=, and its weights with replay=.")


def _with_enable_thinking_expanded(args: Json) -> Json:
    """Return `args` with `thinking` and `chat_template_args` in place of `enable_thinking`.

    `enable_thinking` is lm-eval's name for our `thinking`. It also sets the chat template's
    variable of that name.
    """
    args = dict(args)
    enable_thinking = args.pop("enable_thinking", None)
    if enable_thinking is not None:
        variables = args.get("chat_template_args", {})
        args["chat_template_args"] = {**variables, "enable_thinking": enable_thinking}
        args.setdefault("thinking", enable_thinking)
    return args


def _refuse_weights_args(other_args: Json, engine: ServerSettings) -> None:
    """Raise an `UspaceError` for any argument that is unknown, or that needs `replay=`."""
    for name, value in other_args.items():
        # `lens=off` is harmless, since there is no lens without weights anyway.
        if name in _FROM_LM_EVAL or (name, value) == ("lens", "off"):
            continue
        # The options that a server takes are not in `other_args`, so these all need local weights.
        if name in (*OPTION_NAMES, "dtype", "profile"):
            raise UspaceError(f"{name} is for the weights. Add replay=WEIGHTS, or drop it.")
        # Any other name is unknown, so this call raises an error, which may suggest a correction.
        names_to_suggest = (*_ALL_SERVER_ARGS, "replay", "run_dir", "shard")
        refuse_unknown_keys([name], names_to_suggest, "--model_args")
    # Turning a token id into text takes the tokenizer, which comes with the weights.
    if isinstance(engine.think_end_token, int):
        raise UspaceError("Without replay=WEIGHTS, give think_end_token as text, not as an id.")


def _pick(args: Json, names: Collection[str]) -> Json:
    """Return the arguments that have one of these names."""
    return {name: value for name, value in args.items() if name in names}
