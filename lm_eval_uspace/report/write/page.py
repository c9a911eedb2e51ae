"""Write report.html, a single file with its style sheet, scripts, data and images built in.

The page is rendered by Jinja from the files in templates/.
"""

import base64
import hashlib
import math
import re
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from lm_eval_uspace.report import glossary
from lm_eval_uspace.report.content.document import Document
from lm_eval_uspace.report.glossary import GlossaryTerm
from lm_eval_uspace.report.write import text as markdown_report
from lm_eval_uspace.report.write.plot_files import PlotFiles
from lm_eval_uspace.utils.files import Json
from lm_eval_uspace.utils.formatting import percent

# A button that opens a glossary term's definition. The two placeholders are the term's number and
# the button's text. `Markup.format` escapes both.
_TERM_BUTTON = Markup('<button type="button" class="term" popovertarget="term-{}">{}</button>')
# The footnote marks at the end of a chart's label, as in "Combined * †".
_FOOTNOTE_MARKS = re.compile("( [*†‡])+$")


def html_page(document: Document, answers: Json, plot_files: PlotFiles) -> str:
    """Return the HTML of the report's page.

    Args:
        document: The report's content.
        answers: The JSON data for the page's list of all answers, as content/answers.py builds it.
        plot_files: The images of the document's plots.
    """
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["base64"] = _base64
    environment.filters["percent"] = percent
    environment.filters["linked"] = _TermLinker(document.terms)
    environment.tests["nan"] = math.isnan  # Lets a template write `if value is nan`.
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}  # Compact JSON.
    script = "".join(map(_read_template, ["viewer.js", "folds.js", "answers.js"]))
    return environment.from_string(_read_template("report.html")).render(
        document=document,
        answers=answers,
        plot_files=plot_files,
        titles=markdown_report,  # The page uses the Markdown report's constants for section titles.
        style=_read_template("report.css"),
        script=script,
        # The page's Content-Security-Policy allows only the script with this hash. So a script in a
        # model's answer cannot run, even if the answer were inserted without escaping.
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )


class _TermLinker:
    """A Jinja filter that escapes text, and turns each glossary term in it into a button."""

    def __init__(self, terms: Mapping[str, GlossaryTerm]) -> None:
        # `terms` may also define a user's scores. One of those may be called "a" or "score", so its
        # name is linked only where it is the whole text. Only the names of `our_terms`, which are
        # the registered scores and the metrics, are also linked within a sentence.
        our_terms = set(glossary.score_terms().values()) | set(glossary.METRIC_TERMS.values())
        self.term_numbers: dict[str, int] = {}
        inline_names = []
        # A term's number is its place in `terms`, and gives the id of its definition on the page.
        for number, term in enumerate(terms.values()):
            for name in (term.title, *term.aliases):
                self.term_numbers[name] = number
                if term in our_terms:
                    inline_names.append(name)
        # The longest come first, so that "Length control" wins over "Length".
        inline_names.sort(key=len, reverse=True)
        any_name = "|".join(re.escape(name) for name in inline_names)
        # Match a name only as a whole word, and not as a part of a path or a hyphenated word.
        self.pattern = re.compile(rf"(?<![\w/-])({any_name})(?![\w/-])")

    def __call__(self, plain_text: str) -> Markup:
        text_without_marks = _FOOTNOTE_MARKS.sub("", plain_text)
        is_only_a_name = text_without_marks in self.term_numbers  # As in a table's header.
        if is_only_a_name:
            return _TERM_BUTTON.format(self.term_numbers[text_without_marks], plain_text)
        # The pattern has one capturing group, so `split` returns ordinary text and names in turn:
        # "the AUROC of" gives ["the ", "AUROC", " of"].
        pieces = []
        for index, piece in enumerate(self.pattern.split(plain_text)):
            is_name = index % 2 == 1
            pieces.append(
                _TERM_BUTTON.format(self.term_numbers[piece], piece) if is_name else piece
            )
        return Markup().join(pieces)  # This escapes every piece that is not yet markup.


def _read_template(name: str) -> str:
    return (files("lm_eval_uspace.report.write") / "templates" / name).read_text(encoding="utf-8")


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
