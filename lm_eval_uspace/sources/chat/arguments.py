"""Checks on the model arguments of `uspace-api`, which `ServerSource` runs as it is built.

An argument belongs to the client (`SERVER_ARGS`), to the requests, or to the weights of `replay=`.
"""

from lm_eval_uspace.model.options import NO_STEERING, OPTION_NAMES, ModelOptions
from lm_eval_uspace.model.sampling import SAMPLING_KEYS
from lm_eval_uspace.sources.chat.client import API_KEY_VARIABLE, SERVER_ARGS
from lm_eval_uspace.utils.errors import UspaceError, refuse_unknown_keys
from lm_eval_uspace.utils.files import Json

# The arguments that only the requests use.
OF_REQUESTS = (*SAMPLING_KEYS, "max_gen_toks", "think_budget")
# The arguments about thinking, which the requests and the replay both use.
OF_THINKING = ("thinking", "think_end_token", "chat_template_args")
# lm-eval adds these for every model, so they are accepted even without a replay.
_FROM_LM_EVAL = ("batch_size", "max_batch_size", "device", "trust_remote_code")
_SECRETS = ("api_key", "key", "auth_token", "header")


def refuse_unfit_args(args: Json, top_logprobs: object) -> None:
    """Raise an `UspaceError` for a secret, or for an argument that a server can never take."""
    if secret := [name for name in _SECRETS if name in args]:
        raise UspaceError(
            f"lm-eval stores --model_args. Drop {secret[0]}, and set {API_KEY_VARIABLE}."
        )
    if "steer" in args:
        raise UspaceError(NO_STEERING)
    if "pretrained" in args:
        raise UspaceError("Name the server's model with model=, and its weights with replay=.")
    if top_logprobs is not None and not (type(top_logprobs) is int and top_logprobs >= 0):
        raise UspaceError(f"top_logprobs={top_logprobs} is not valid: give 0 or more, or None.")


def request_options(args: Json) -> ModelOptions:
    """Return the options that shape the requests.

    `args` is changed in place: the shorthand `enable_thinking` is expanded into `thinking` and
    `chat_template_args`, so that a replay gets the same switch.
    """
    if (switch := args.pop("enable_thinking", None)) is not None:
        variables = args.get("chat_template_args", {})
        args["chat_template_args"] = {**variables, "enable_thinking": switch}
        args.setdefault("thinking", switch)
    return ModelOptions(**{k: v for k, v in args.items() if k in (*OF_REQUESTS, *OF_THINKING)})


def refuse_weights_args(args: Json) -> None:
    """Raise an `UspaceError` for any argument that is unknown, or that needs `replay=`."""
    known = (*OF_REQUESTS, *OF_THINKING, *_FROM_LM_EVAL)
    others = [name for name in args if name not in known and (name, args[name]) != ("lens", "off")]
    if of_weights := [name for name in others if name in (*OPTION_NAMES, "dtype", "profile")]:
        raise UspaceError(f"{of_weights[0]} is for the weights. Add replay=WEIGHTS, or drop it.")
    refuse_unknown_keys(
        others,
        (*known, *SERVER_ARGS, "replay", "top_logprobs", "trust_template", "run_dir", "shard"),
        "--model_args",
    )
    if isinstance(args.get("think_end_token"), int):
        raise UspaceError("Without replay=WEIGHTS, give think_end_token as text, not as an id.")
