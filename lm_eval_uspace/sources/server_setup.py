"""Choose how a chat server samples and stops, from the user's arguments and the server's traits.

The traits come from *probes*, which are a few trial requests to the server. `ServerSource.setup`
calls `check_arguments` before it sends the probes, so that an invalid argument costs no request.
"""

from dataclasses import asdict, replace

from lm_eval_uspace.model.options import ModelOptions
from lm_eval_uspace.model.sampling import (
    SAMPLING_KEYS,
    choose_budgets,
    choose_sampling,
    stop_strings,
)
from lm_eval_uspace.sources.chat.traits import ServerTraits
from lm_eval_uspace.store.settings import GenerationSettings
from lm_eval_uspace.utils.errors import UspaceError
from lm_eval_uspace.utils.files import Json


def check_arguments(gen_kwargs: Json, options: ModelOptions) -> None:
    """Raise `UspaceError` if a generation setting is invalid, or cannot work with any server.

    The settings come from `--gen_kwargs`, and their defaults from `--model_args` (`options`).
    """
    if "think_budget" in gen_kwargs or options.think_budget:
        raise UspaceError("A server cannot be made to end its thinking. Drop think_budget.")
    # The next three calls are made only for the errors that they raise. We do not yet know whether
    # the model thinks, so we assume that it does.
    stop_strings(gen_kwargs.get("until"))
    choose_sampling(gen_kwargs, options, checkpoint_settings={}, thinks=True)
    choose_budgets(gen_kwargs, options, thinks=True, context=None)


def choose_server_generation(
    gen_kwargs: Json, options: ModelOptions, traits: ServerTraits, extra_body: Json
) -> GenerationSettings:
    """Return the settings that the server will really generate with.

    Args:
        gen_kwargs: The user's `--gen_kwargs`, which override `options`.
        options: The user's `--model_args`.
        traits: What the server supports. If its model thinks, the defaults are those for thinking.
        extra_body: Extra fields for every request. They override `gen_kwargs` and `options`.
    """
    # A user who names a marker, and leaves `thinking` unset, implies that the model thinks.
    marker_implies_thinking = bool(options.think_end_token) and options.thinking is None
    thinks = traits.thinks or marker_implies_thinking
    # For a server, we know neither the checkpoint's generation config nor its context length.
    sampling = choose_sampling(gen_kwargs, options, checkpoint_settings={}, thinks=thinks)
    budgets = choose_budgets(gen_kwargs, options, thinks=thinks, context=None)

    # A run from release 0.2 is resumed without probes, so its `was_probed` is False. That release
    # did not record the values from `extra_body`. Recording them now would change the run's
    # fingerprint, and the run would start again in a new folder.
    if traits.was_probed:
        # `extra_body` overrides our fields in each request, so its values are the ones to record.
        overrides = {
            name: extra_body[name] for name in SAMPLING_KEYS if extra_body.get(name) is not None
        }
        sampling = replace(sampling, **overrides)
        # The OpenAI API has two names for the budget.
        budget = extra_body.get("max_completion_tokens") or extra_body.get("max_tokens")
        if budget:
            budgets = {kind: int(budget) for kind in budgets}
        # None in `extra_body` removes a field from the request. The server then uses its default,
        # as it does for a field that it ignores.
        removed = [name for name, value in extra_body.items() if value is None]
        traits = replace(traits, ignored=traits.ignored + removed)

    return GenerationSettings(
        **asdict(sampling),
        budgets=budgets,
        stop_strings=stop_strings(gen_kwargs.get("until")),
        stop_tokens=[],  # Only the server knows them.
        # The request fields that turn thinking on or off, and that disable the server's default
        # penalties, such as {"presence_penalty": 0}.
        request_fields=traits.request_fields(options.thinking),
        # The sampling options that we cannot set, so that the server's own values apply.
        servers_own=traits.servers_own(sampling),
    )
