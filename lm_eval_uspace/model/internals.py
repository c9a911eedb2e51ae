"""What we use of lm-eval beyond its documented interface. If one is gone, we say so plainly."""

from collections.abc import Mapping
from importlib import import_module, metadata
from operator import attrgetter

from lm_eval_uspace.utils.errors import UspaceError

TESTED = "0.4.13"
OF_TASKS = {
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
OF_LOADING = {
    "lm_eval.models.huggingface": (
        "HFLM._create_tokenizer",
        "HFLM._get_config",
        "HFLM.AUTO_MODEL_CLASS",
        "HFLM.apply_chat_template",
    ),
}
"""Apart, since these import PyTorch."""


def require(needed: Mapping[str, tuple[str, ...]]) -> None:
    for module, names in needed.items():
        for name in names:
            try:
                attrgetter(name)(import_module(module))
            except (AttributeError, ImportError) as error:
                raise UspaceError(
                    f"lm-eval {metadata.version('lm-eval')} lacks {module}.{name}, which "
                    f"lm-eval-uspace relies on ({error}). Upgrade lm-eval-uspace, or go back with "
                    f"pip install lm-eval=={TESTED}."
                ) from error
