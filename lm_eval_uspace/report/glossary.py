"""The titles and definitions that the report shows to its reader.

The texts for the metrics, the statuses and the categories of doubt are in this module. The texts
for the scores are in `scores.registry`.
"""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from lm_eval_uspace.analysis.table import AnswerTable
from lm_eval_uspace.scores.registry import OURS, SCORES, USPACE_PAPER
from lm_eval_uspace.scores.user_formula import UserFormula
from lm_eval_uspace.utils.formatting import join_with_and, remove_tag

MORE_DOUBT = "Higher means more doubt."
"""The `direction` of every score. Each metric has its own."""
_table_titles: ContextVar[dict[str, str]] = ContextVar("table_titles")
"""Maps the name of each user's score to its title. It is set only within `using_titles_of`."""


class GlossaryTerm(NamedTuple):
    """The definition of a score or a metric, as the report shows it."""

    title: str
    meaning: str
    """A sentence or two on what it is."""
    source: str
    """Where the definition comes from, such as a paper."""
    direction: str = MORE_DOUBT
    """One sentence on how to read a high or a low value."""
    aliases: tuple[str, ...] = ()
    """Other spellings of the title in the report. The HTML page links them to the definition."""


# Two values of `direction` that several metrics share.
_HIGHER = "Higher is better."
_CHANCE = "Higher is better, and 50 is chance."
# The keys are the metrics' names in the CSV files. A `source` of `OURS` means this project.
METRIC_TERMS = {
    "auroc": GlossaryTerm(
        title="AUROC",
        meaning="How often a wrong answer has a higher score than a right one.",
        source="Standard",
        direction=_CHANCE,
    ),
    "auroc_lc": GlossaryTerm(
        title="Length control",
        meaning="The same metric, among answers of similar length only: it is averaged "
        "over ten bins of length.",
        source=USPACE_PAPER,
        direction="A score that measures nothing but length gets close to the chance level.",
        aliases=(
            "length-controlled AUROC",
            "length-controlled",
            "length control",
            "Controlled",
            "Length-controlled",
        ),
    ),
    "auroc_drop": GlossaryTerm(
        title="Drop",
        meaning="What a metric loses under length control, on the same answers.",
        source=OURS,
        direction="A large drop in AUROC means that the score relied largely on length.",
    ),
    "auroc_bal": GlossaryTerm(
        title="Balanced AUROC",
        meaning=(
            "A stricter length-controlled AUROC, in which length itself gets exactly 50. Pairs in "
            "which the wrong answer is longer count as much in total as pairs in which it is "
            "shorter."
        ),
        source=OURS,
        direction=_CHANCE,
        aliases=("balanced AUROC", "Balanced"),
    ),
    "auroc_all": GlossaryTerm(
        title="Unscored as wrong",
        meaning="The result when the answers that are unscored because the model did not complete "
        "them are counted as wrong.",
        source=OURS,
        direction=_HIGHER,
    ),
    "auprc": GlossaryTerm(
        title="AUPRC",
        meaning="The average precision at finding wrong answers.",
        source="Standard",
        direction="Higher is better, and a random score gets the share of wrong answers.",
    ),
    "aurc": GlossaryTerm(
        title="AURC",
        meaning="The error rate among the answers with the lowest scores, averaged over "
        "every cut-off.",
        source="Standard",
        direction="Lower is better.",
    ),
    "prr": GlossaryTerm(
        title="PRR",
        meaning=(
            "The prediction-rejection ratio: a score's gain in AURC over a random score, as a "
            "percentage of a perfect score's gain."
        ),
        source="As in LM-Polygraph",
        direction="Higher is better: 0 is chance, and 100 the best.",
    ),
    "brier": GlossaryTerm(
        title="Brier score",
        meaning="The mean squared gap between the stated chance of being wrong and the outcome, "
        "which is 1 for a wrong answer and 0 for a right one.",
        source="Standard",
        direction="Lower is better.",
    ),
    "calibration_error": GlossaryTerm(
        title="Calibration error",
        meaning="The mean gap between stated chances and the share of wrong answers, over "
        "ten bins of the chance.",
        source="Standard",
        direction="Lower is better.",
    ),
}

# What each status of an unscored answer means. `define_statuses` turns an entry into a sentence,
# such as: "no_marker" means that the thinking never ended.
_STATUSES = {
    "truncated": "cut off at the token budget",
    "no_marker": "that the thinking never ended",
    "multi_marker": "that the thinking ended more than once",
    "no_answer": "that no answer could be read from the model's text",
    "non_finite": "that the model's numbers were NaN or infinite",
    "undecided": "that the grading rule could not tell right from wrong",
}

# The four categories of doubt. The report turns an entry into a sentence, such as: Ambiguity is
# that the question can be read in several ways.
DOUBT_KINDS = {
    "ambiguity": "that the question can be read in several ways",
    "incompleteness": "that something needed is missing",
    "conflicting_evidence": "that the evidence points in different directions",
    "general_uncertainty": "plain unsureness, with no cause named",
}


def is_shipped_score(name: str) -> bool:
    """Return whether a score is one that we ship, and not a user's formula or column."""
    return name in SCORES and not isinstance(SCORES[name].formula, UserFormula)


def define_statuses(statuses: Collection[str]) -> list[str]:
    """Return a defining sentence for each status. Statuses not in `_STATUSES` are skipped."""
    return [f'"{name}" means {text}.' for name, text in _STATUSES.items() if name in statuses]


@contextmanager
def using_titles_of(table: AnswerTable) -> Iterator[None]:
    """Within a `with` statement, let `score_title` use the titles that the table's runs stored.

    When a run folder stores the values of a user's formula, it also stores the formula's title, as
    `label`. A report can thus show that title even if the formula is no longer registered.
    """
    titles = {}
    for cell_info in table.infos:
        for name, formula in cell_info.formulas.items():
            # A name may end in a tag, as in "mine [1a2b3c4d]". The title gets the same tag.
            untagged_name = remove_tag(name)
            tag = name.removeprefix(untagged_name)
            titles[name] = formula.label + tag
    token = _table_titles.set(titles)
    try:
        yield
    finally:
        _table_titles.reset(token)


def score_title(name: str) -> str:
    """Return a score's title for display, such as "U-Lens".

    The title of a user's score is the `label` that the user gave it, or else its name. If another
    score has the same title, the name is appended to the user's title: "Entropy (my_entropy)".
    """
    stored_titles = _table_titles.get({})  # Empty outside `using_titles_of`.
    registered_titles = {score.name: score.title for score in SCORES.values()}
    titles = stored_titles | registered_titles  # A registered title overrides a stored one.
    title = titles.get(name, name)
    is_shared = list(titles.values()).count(title) > 1
    is_users_label = not is_shipped_score(name) and title != name
    if is_shared and is_users_label:
        return f"{title} ({name})"
    return title


def join_titles(names: Iterable[str]) -> str:
    """Return the titles of some scores as a phrase, such as "Length, U-Lens and A-cone"."""
    return join_with_and(score_title(name) for name in names)


def score_terms() -> dict[str, GlossaryTerm]:
    """Return the definition of every registered score, by its name."""
    return {
        name: GlossaryTerm(score_title(name), score.meaning, score.source)
        for name, score in SCORES.items()
    }
