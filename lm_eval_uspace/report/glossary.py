"""The proper name of each metric, and what it is. Each score is defined in its registry."""

from typing import NamedTuple

from lm_eval_uspace.scores.registry import OURS, PAPER, SCORES

MORE_DOUBT = "Higher means more doubt."


class GlossaryTerm(NamedTuple):
    title: str
    meaning: str
    """One sentence."""
    source: str
    direction: str = MORE_DOUBT
    aliases: tuple[str, ...] = ()
    """Other ways in which the report writes it."""


_HIGHER, _CHANCE = "Higher is better.", "Higher is better, and 50 is chance."
METRICS = {
    "auroc": GlossaryTerm(
        "AUROC",
        "How often a wrong answer has a higher score than a right one.",
        "Standard",
        _CHANCE,
    ),
    "auroc_lc": GlossaryTerm(
        "Length control",
        "The same metric, among answers of similar length only: it is averaged over ten bins of"
        " length.",
        PAPER,
        "A score that is only length falls towards chance.",
        ("length-controlled AUROC", "length-controlled", "length control", "Controlled"),
    ),
    "auroc_drop": GlossaryTerm(
        "Drop",
        "What a metric loses under length control, on the same answers.",
        OURS,
        "A large drop in AUROC means that much of the score was length.",
    ),
    "auroc_bal": GlossaryTerm(
        "Balanced AUROC",
        "Length-controlled AUROC in which pairs count alike whichever answer is the longer, so "
        "that length itself has exactly 50.",
        OURS,
        _CHANCE,
        ("balanced AUROC", "Balanced"),
    ),
    "auroc_all": GlossaryTerm(
        "Unscored as wrong",
        "The figure over all answers, with the unfinished ones counted as wrong.",
        OURS,
        _HIGHER,
    ),
    "auprc": GlossaryTerm(
        "AUPRC",
        "The average precision at finding wrong answers.",
        "Standard",
        "Higher is better, and the error rate is chance.",
    ),
    "aurc": GlossaryTerm(
        "AURC",
        "The error rate among the answers with the lowest scores, averaged over every cut-off.",
        "Standard",
        "Lower is better.",
    ),
    "prr": GlossaryTerm(
        "PRR",
        "The prediction-rejection ratio: how far AURC lies from a random order's towards the "
        "best order's.",
        "As in LM-Polygraph",
        "Higher is better: 0 is chance, and 100 the best.",
    ),
    "brier": GlossaryTerm(
        "Brier score",
        "The mean squared gap between the stated chance of being wrong and what happened.",
        "Standard",
        "Lower is better.",
    ),
    "calibration_error": GlossaryTerm(
        "Calibration error",
        "The mean gap between stated chances and the share of wrong answers, over ten bins of "
        "the chance.",
        "Standard",
        "Lower is better.",
    ),
}


KINDS = {
    "ambiguity": "that the question can be read in several ways",
    "incompleteness": "that something needed is missing",
    "conflicting_evidence": "that the grounds point different ways",
    "general_uncertainty": "plain unsureness, with no cause named",
}
"""What each kind of doubt is."""


def title(name: str) -> str:
    """Someone's own score keeps its name."""
    return SCORES[name].title if name in SCORES else name


def score_terms() -> dict[str, GlossaryTerm]:
    return {name: GlossaryTerm(one.title, one.meaning, one.source) for name, one in SCORES.items()}
