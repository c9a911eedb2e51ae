"""List the undocumented lm-eval names that we use, and check that they exist.

A later release of lm-eval may rename any of them. A module that relies on them first calls
`require_lm_eval_names`, so that the user gets a clear error that says which release to install.
"""

from collections.abc import Mapping
from importlib import import_module, metadata
from operator import attrgetter

from lm_eval_uspace.utils.errors import UspaceError

TESTED_VERSION = "0.4.13"
"""The release of lm-eval that is known to have all the names below."""
LM_EVAL_NAMES_FOR_TASKS = {
    "lm_eval.api.filter": ("Filter", "FilterEnsemble"),
    "lm_eval.api.group": ("Group.get_all_tasks",),
    "lm_eval.api.model": ("LM.all_gather", "LM.gather_object", "TemplateLM.chat_template"),
    "lm_eval.api.task": (
        "ConfigurableTask.apply_filters",
        "ConfigurableTask.build_all_requests",
        "ConfigurableTask.construct_requests",
        "ConfigurableTask.download",
    ),
    "lm_eval.models.utils": ("normalize_gen_kwargs", "resolve_max_length"),
    "lm_eval.utils": ("simple_parse_args_string",),
}
"""The names that we need to run tasks. Each key is the lm-eval module that defines them."""
LM_EVAL_NAMES_FOR_LOADING = {
    "lm_eval.models.huggingface": (
        "HFLM._create_tokenizer",
        "HFLM._get_config",
        "HFLM.AUTO_MODEL_CLASS",
        "HFLM.apply_chat_template",
    ),
}
"""The names that we need to load weights. `HFLM` is the class behind lm-eval's `--model hf`.

These names have a list of their own because checking them imports torch, which is slow.
"""


def require_lm_eval_names(needed: Mapping[str, tuple[str, ...]]) -> None:
    """Raise `UspaceError` if the installed lm-eval lacks any of the `needed` names."""
    for module, names in needed.items():
        for name in names:
            try:
                # Unlike getattr, attrgetter follows a dotted name such as "Class.method".
                attrgetter(name)(import_module(module))
            except (AttributeError, ImportError) as error:
                raise UspaceError(
                    f"lm-eval {metadata.version('lm-eval')} lacks {module}.{name}, which "
                    f"lm-eval-uspace relies on ({error}). Upgrade lm-eval-uspace, or go back with "
                    f"pip install lm-eval=={TESTED_VERSION}."
                ) from error
