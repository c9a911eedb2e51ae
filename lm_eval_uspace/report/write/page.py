"""report.html: one file that needs nothing else."""

import base64
import hashlib
import re
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.glossary import GlossaryTerm
from lm_eval_uspace.report.write import text
from lm_eval_uspace.report.write.pictures import Drawn
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import percent

_BUTTON = Markup('<button type="button" class="term" popovertarget="term-{}">{}</button>')


def page(document: Document, answers: Json, drawn: Drawn) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "base64": _base64,
        "percent": percent,
        "linked": _Linker(document.terms),
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _template("viewer.js") + _template("answers.js")
    return environment.from_string(_template("report.html")).render(
        document=document,
        answers=answers,
        drawn=drawn,
        titles=text,
        style=_template("report.css"),
        script=script,
        # The page's policy lets only this script run, should any text ever escape its quoting.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


class _Linker:
    """Escapes a text, and makes each name in it a button that shows what it means."""

    def __init__(self, terms: Mapping[str, GlossaryTerm]) -> None:
        self.numbers: dict[str, int] = {}
        for number, term in enumerate(terms.values()):
            self.numbers |= dict.fromkeys((term.title, *term.aliases), number)
        ours = {*glossary.score_terms().values(), *glossary.METRICS.values()}
        # A user's score may be called "a" or "score", so it is linked only where it stands alone.
        within = [
            name for term in terms.values() if term in ours for name in (term.title, *term.aliases)
        ]
        names = "|".join(map(re.escape, sorted(within, key=len, reverse=True)))
        self.pattern = re.compile(rf"(?<![\w/-])({names})(?![\w/-])")

    def __call__(self, plain: str) -> Markup:
        if (name := re.sub("( [*†‡])+$", "", plain)) in self.numbers:
            return _BUTTON.format(self.numbers[name], plain)
        parts = self.pattern.split(plain)
        return Markup().join(
            _BUTTON.format(self.numbers[part], part) if place % 2 else part
            for place, part in enumerate(parts)
        )


def _template(name: str) -> str:
    return (files("lm_eval_uspace.report.write") / "templates" / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
