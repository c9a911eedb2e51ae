"""report.html: one file that needs nothing else."""

import base64
import hashlib
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.content.viewer import Shown
from lm_eval_uspace.report.write.text import NOTES_TITLE


def page(document: Document, traces: list[Shown]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = _base64
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _template("viewer.js")
    return environment.from_string(_template("report.html")).render(
        document=document,
        notes_title=NOTES_TITLE,
        traces=[vars(trace) for trace in traces],
        style=_template("report.css"),
        script=script,
        # The page's policy lets only this script run, should any text ever escape its quoting.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


def _template(name: str) -> str:
    return (files("lm_eval_uspace.report.write") / "templates" / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
