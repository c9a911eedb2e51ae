"""The proper name of each score and metric, and what it is. CSV files and lm-eval keep the keys."""

from typing import NamedTuple

MORE_DOUBT = "Higher means more doubt."
_PAPER, _OURS = "Braun et al. 2026", "Ours"
_DEEPCONF, _TOKUR = "Fu et al. 2025", "TokUR, 2025"


class Term(NamedTuple):
    title: str
    meaning: str
    """One sentence."""
    source: str
    direction: str = MORE_DOUBT
    aliases: tuple[str, ...] = ()
    """Other ways in which the report writes it."""


def _as_in_paper(title: str, meaning: str) -> Term:
    return Term(title, meaning, f"A baseline of {_PAPER}")


SCORES = {
    "length": _as_in_paper("Length", "How long the answer is, its thinking included."),
    "msp": _as_in_paper(
        "MSP", "Maximum sequence probability, here minus the probability of the first token."
    ),
    "max_entropy": _as_in_paper(
        "Max entropy", "The model's entropy at the token where it was least sure."
    ),
    "mean_nll": _as_in_paper(
        "Mean NLL", "Minus the mean log-probability of the tokens that the model wrote."
    ),
    "predictive_entropy": _as_in_paper(
        "Predictive entropy", "The model's entropy, averaged over all tokens."
    ),
    "self_certainty": _as_in_paper(
        "Self-Certainty",
        "How far the model's distributions are from an even one, with its sign turned.",
    ),
    "deepconf": Term(
        "DeepConf",
        "The mean log-probability of the 20 likeliest tokens at each step, which is DeepConf's "
        "confidence with its sign turned.",
        _DEEPCONF,
    ),
    "a_cone": Term(
        "A-cone",
        "How far the hidden state at the end of the thinking leans towards words of doubt.",
        _PAPER,
    ),
    "ulens": Term("U-Lens", "A-cone times the mean entropy of the thinking.", _PAPER),
    "think_entropy": Term(
        "Thinking entropy",
        "The mean entropy up to the end of the thinking, which is U-Lens without its lens.",
        _OURS,
    ),
    "deepconf_tail": Term("DeepConf tail", "DeepConf over the last 2,048 tokens.", _DEEPCONF),
    "deepconf_lowest": Term(
        "DeepConf lowest", "DeepConf over the least confident window of 2,048 tokens.", _DEEPCONF
    ),
    "deepconf_bottom10": Term(
        "DeepConf bottom 10%",
        "DeepConf over the least confident tenth of the windows of 2,048 tokens.",
        _DEEPCONF,
    ),
    "top_entropy": Term(
        "Top-20 entropy",
        "The mean entropy among the 20 likeliest tokens, for servers that give no more.",
        _OURS,
    ),
    "choice_prob": Term(
        "Choice probability", "Minus the probability of the likeliest option.", _OURS
    ),
    "choice_margin": Term(
        "Choice margin", "The second option's probability minus the first's.", _OURS
    ),
    "choice_entropy": Term("Choice entropy", "The entropy over the options.", _OURS),
    "semantic_entropy": Term(
        "Semantic Entropy",
        "The entropy over the meanings of several sampled answers, weighted by their probability.",
        "Farquhar et al. 2024",
    ),
    "semantic_entropy_discrete": Term(
        "Discrete Semantic Entropy",
        "Semantic Entropy with equal weights for the samples.",
        "Farquhar et al. 2024",
    ),
    "sentence_sar": Term(
        "SentenceSAR",
        "How unlikely several sampled answers are, once similar ones support each other.",
        "Duan et al. 2024",
    ),
    "p_true": Term(
        "P(True)",
        'Minus the log-probability of "True" when the model is asked whether its answer is true.',
        "Kadavath et al. 2022",
    ),
    "tokur_total": Term(
        "TokUR total",
        "The entropy of the mean prediction under noisy weights, summed over tokens.",
        _TOKUR,
    ),
    "tokur_aleatoric": Term(
        "TokUR aleatoric", "The mean entropy under noisy weights, summed over tokens.", _TOKUR
    ),
    "tokur_epistemic": Term(
        "TokUR epistemic",
        "How far predictions under noisy weights disagree, summed over tokens.",
        _TOKUR,
    ),
    "feature_gaps": Term(
        "Feature-Gaps",
        "A fit on three directions in the hidden states, which needs labels.",
        "Bakman et al. 2025",
    ),
    "combined": Term(
        "Combined",
        "The chance of being wrong, fitted from the other scores and length on the labels of "
        "other items.",
        _OURS,
    ),
    "probe": Term(
        "Probe",
        "The chance of being wrong, fitted from the hidden state on the labels of other items.",
        _OURS,
    ),
    "combined_transfer": Term(
        "Combined (other tasks)", "Combined, fitted only on the labels of the other tasks.", _OURS
    ),
    "probe_transfer": Term(
        "Probe (other tasks)", "Probe, fitted only on the labels of the other tasks.", _OURS
    ),
}
_HIGHER, _CHANCE = "Higher is better.", "Higher is better, and 50 is chance."
METRICS = {
    "auroc": Term(
        "AUROC",
        "How often a wrong answer has a higher score than a right one.",
        "Standard",
        _CHANCE,
    ),
    "auroc_lc": Term(
        "Length control",
        "The same metric, among answers of similar length only: it is averaged over ten bins of"
        " length.",
        _PAPER,
        "A score that is only length falls towards chance.",
        ("length-controlled AUROC", "length-controlled", "length control", "Controlled"),
    ),
    "auroc_drop": Term(
        "Drop",
        "What a metric loses under length control, on the same answers.",
        _OURS,
        "A large drop in AUROC means that much of the score was length.",
    ),
    "auroc_bal": Term(
        "Balanced AUROC",
        "Length-controlled AUROC in which pairs count alike whichever answer is the longer, so "
        "that length itself has exactly 50.",
        _OURS,
        _CHANCE,
        ("balanced AUROC", "Balanced"),
    ),
    "auroc_all": Term(
        "Unscored as wrong",
        "The figure over all answers, with the unfinished ones counted as wrong.",
        _OURS,
        _HIGHER,
    ),
    "auprc": Term(
        "AUPRC",
        "The average precision at finding wrong answers.",
        "Standard",
        "Higher is better, and the error rate is chance.",
    ),
    "aurc": Term(
        "AURC",
        "The error rate among the answers with the lowest scores, averaged over every cut-off.",
        "Standard",
        "Lower is better.",
    ),
    "prr": Term(
        "PRR",
        "The prediction-rejection ratio: how far AURC lies from a random order's towards the "
        "best order's.",
        "As in LM-Polygraph",
        "Higher is better: 0 is chance, and 100 the best.",
    ),
    "brier": Term(
        "Brier score",
        "The mean squared gap between the stated chance of being wrong and what happened.",
        "Standard",
        "Lower is better.",
    ),
    "calibration_error": Term(
        "Calibration error",
        "The mean gap between stated chances and the share of wrong answers, over ten bins of "
        "the chance.",
        "Standard",
        "Lower is better.",
    ),
}


def title(name: str) -> str:
    """Someone's own score keeps its name."""
    return SCORES[name].title if name in SCORES else name
