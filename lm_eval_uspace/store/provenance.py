"""When and with what a run folder was made."""

import platform
from contextlib import suppress
from datetime import datetime, timezone
from functools import cache
from importlib import metadata

from lm_eval_uspace.files import Json

LIBRARIES = ("lm-eval-uspace", "lm-eval", "torch", "transformers", "math-verify", "vllm", "openai")

library_version = cache(metadata.version)


def provenance() -> Json:
    versions = {}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    return {"created": created, "python": platform.python_version(), **versions}
