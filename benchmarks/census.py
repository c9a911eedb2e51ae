"""The census: how much of a confidence score is length, and how much is difficulty, in 84 models.

    python benchmarks/census.py ANSWERS.parquet --plot docs/census.png

docs/census.md describes the input, and reports what this script prints. The plan below was
committed before the first run. Its author had seen the models' names, lengths and blanks, and a
few results of an earlier look at the same data, which the page lists.

Models
    A *family* is the models of one maker. The main results are on the models that have both
    confidences and whose length includes any thinking, split into direct and thinking models.
    The remaining models that have predictions are measured by their stated confidence alone.

Answers
    An answer counts if it has a prediction and every score that its model is measured by, so that
    all scores are compared on the same answers. A stated confidence above 1 is taken as missing.

Scores
    Length, the two confidences, and the sum of the two confidences' ranks within the model. The
    sum looked promising in the earlier look, so its test is not blind.

Metrics
    AUROC: raw, and under the balanced control for length and for difficulty. A question's
    difficulty is the share of wrong answers to it among the models of all other families. The
    plain decile controls are printed as well, but no conclusion rests on them.

Intervals
    A group's result is the median over its models. Its 95% interval resamples questions, with the
    same draws for every model. It does not cover the choice of models, so the median of the
    families' medians is printed as a check on large families.

What answers each question
    1. Length: the median of raw minus length-controlled AUROC.
    2. Difficulty: the median of raw minus difficulty-controlled AUROC, and the number of models
       whose controlled interval lies above 50.
    3. Thinking: the mean change over pairs of the same weights, on the questions that count in
       both. A pair whose thinking was cut at about 2,048 tokens is shown, but not averaged.
    4. Without labels: the score with the highest median raw AUROC in a group. It is clearly best
       if the median of its paired difference to every other score has an interval above 0.
    5. The sum of ranks: it passes if that also holds against each model's better confidence.
"""

import argparse
import re
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from lm_eval_uspace.analysis.stats.arrays import BALANCED_AUROC, Floats, Observations
from lm_eval_uspace.analysis.stats.bootstrap import metric_series
from lm_eval_uspace.analysis.stats.intervals import percentile_interval
from lm_eval_uspace.utils.grouping import group_by
from lm_eval_uspace.utils.parallel import in_parallel

RESAMPLES = 500
SEED = 0
LEVEL = 0.95

FAMILIES = {
    "Alibaba": "Qwen",
    "Anthropic": "claude",
    "DeepSeek": "deepseek",
    "Google": "gemini|gemma",
    "Meta": "Llama|Meta-Llama",  # With NVIDIA's Nemotron models, which derive from Llama.
    "Microsoft": "Phi|phi",
    "Mistral": "Mistral|Mixtral",
    "OpenAI": r"gpt|o\d",
    "xAI": "grok",
}
"""For each family, a pattern for the start of its models' names."""
THINK_SUFFIX = "-think"
"""Ends the name of a Qwen3 model with thinking on. Without it, the name is of the same weights."""
CUT_THINKERS = (
    "Llama-3.1-Nemotron-Nano-4B-v1.1",
    "Phi-4-mini-reasoning",
    "Phi-4-reasoning",
    "Qwen3-235B-A22B-fp8-tput-think",
)
"""Thinking models whose answers were cut at about 2,048 tokens."""
HIDDEN_THINKERS = (
    "deepseek-reasoner",
    "grok-3-mini-beta",
    "o1-mini-2024-09-12",
    "o3-mini-2025-01-31",
    "o4-mini-2025-04-16",
)
"""Thinking models whose length leaves out the thinking."""
MIN_DISTINCT_PROBABILITIES = 100
"""With fewer distinct values, a model's token probabilities are taken as placeholders."""

DIRECT = "direct"
THINKING = "thinking"
DIRECT_STATED_ONLY = "direct, no probabilities"
HIDDEN = "hidden thinking"

LENGTH = "length"
PROBABILITY = "token probability"
STATED = "stated confidence"
RANK_SUM = "sum of ranks"
SCORES = (LENGTH, PROBABILITY, STATED, RANK_SUM)

RAW = "raw"
BY_LENGTH = "length controlled"
BY_DIFFICULTY = "difficulty controlled"
METRICS = (RAW, BY_LENGTH, BY_DIFFICULTY)
PLAIN_METRICS = ("length deciles", "difficulty deciles")

Results = dict[tuple[str, str], Floats]
"""One model's AUROCs by score and metric, in points. Each is a value and then its resamples."""


def read_answers(path: Path) -> dict[str, pd.DataFrame]:
    """Return the answers of each model that has predictions, with a row for every question."""
    table = pd.read_parquet(path)
    has_prediction = table["prediction"].fillna("") != ""
    table["wrong"] = (table["prediction"] != table["gold"]).astype(float).where(has_prediction)
    table["stated_confidence"] = table["stated_confidence"].mask(table["stated_confidence"] > 1)
    wrong = table.pivot(index="id", columns="model", values="wrong").dropna(axis=1, how="all")

    answers = {}
    for model in wrong.columns:
        other_families = [other for other in wrong.columns if family(other) != family(model)]
        rows = table[table["model"] == model].set_index("id").reindex(wrong.index)
        answers[model] = rows.assign(difficulty=wrong[other_families].mean(axis=1))
    return answers


def family(model: str) -> str:
    """Return the maker of a model."""
    for name, pattern in FAMILIES.items():
        if re.match(pattern, model):
            return name
    raise SystemExit(f"{model} is in no family. Add it to FAMILIES.")


def model_group(model: str, rows: pd.DataFrame) -> str:
    """Return the group in which a model is summarised."""
    if model in HIDDEN_THINKERS:
        return HIDDEN
    if rows["mean_token_probability"].nunique() < MIN_DISTINCT_PROBABILITIES:
        return DIRECT_STATED_ONLY
    return THINKING if model.endswith(THINK_SUFFIX) or model in CUT_THINKERS else DIRECT


def counted_rows(rows: pd.DataFrame, *, with_probability: bool = True) -> pd.Series:
    """Return which answers have a prediction and everything that they are measured by."""
    needed = ["wrong", "length", "difficulty", "stated_confidence"]
    if with_probability:
        needed.append("mean_token_probability")
    return rows[needed].notna().all(axis=1)


def measure(rows: pd.DataFrame, counted: pd.Series, *, with_probability: bool = True) -> Results:
    """Measure one model's scores on the counted answers. A higher score means more doubt."""
    kept = rows.where(counted)
    scores = {STATED: -kept["stated_confidence"]}
    if with_probability:
        scores[LENGTH] = kept["length"]
        scores[PROBABILITY] = -kept["mean_token_probability"]
        scores[RANK_SUM] = scores[STATED].rank() + scores[PROBABILITY].rank()

    # The other answers stay in as NaN, so that every model gets the same draws of questions.
    wrong = (rows["wrong"] == 1).to_numpy()
    values = np.array(list(scores.values()), dtype=float)
    results = {}
    for control in ("length", "difficulty"):
        data = Observations(wrong, rows[control].fillna(0).to_numpy(float), values)
        series = 100 * metric_series(data, ["auroc", BALANCED_AUROC, "auroc_lc"], RESAMPLES, SEED)
        for score, (raw, balanced, plain) in zip(scores, series, strict=True):
            results[score, RAW] = raw
            results[score, f"{control} controlled"] = balanced
            results[score, f"{control} deciles"] = plain
    return results


def measure_models(answers: dict[str, pd.DataFrame]) -> dict[str, dict[str, Results]]:
    """Return the results of every model, by group and then by model."""
    groups = {model: model_group(model, rows) for model, rows in answers.items()}
    jobs = {}
    for model, rows in answers.items():
        has_both = groups[model] in (DIRECT, THINKING)
        counted = counted_rows(rows, with_probability=has_both)
        jobs[model] = partial(measure, rows, counted, with_probability=has_both)
    results = in_parallel("Models", jobs)
    return {
        group: {model: results[model] for model in results if groups[model] == group}
        for group in (DIRECT, THINKING, DIRECT_STATED_ONLY, HIDDEN)
    }


def measure_pairs(answers: dict[str, pd.DataFrame]) -> dict[str, tuple[Results, Results]]:
    """Return each thinking model's results with thinking off and on, on the shared questions."""
    pairs = {name: name.removesuffix(THINK_SUFFIX) for name in answers if THINK_SUFFIX in name}
    jobs = {}
    for thinking, direct in pairs.items():
        shared = counted_rows(answers[thinking]) & counted_rows(answers[direct])
        for model in (direct, thinking):
            jobs[model] = partial(measure, answers[model], shared)
    results = in_parallel("Pairs", jobs)
    return {thinking: (results[direct], results[thinking]) for thinking, direct in pairs.items()}


def with_interval(series: Floats, sign: str = "") -> str:
    """Format a value and the interval of its resamples. A `sign` of "+" marks a difference."""
    interval = percentile_interval(series, LEVEL, n=1)
    return f"{interval.value:{sign}.1f} ({interval.low:.1f} to {interval.high:.1f})"


def count_above(all_series: Floats, threshold: float) -> str:
    """Say how many series, one in each row, have an interval wholly above a threshold."""
    count = sum(percentile_interval(series, LEVEL, n=1).low > threshold for series in all_series)
    return f"{count} of {len(all_series)}"


def median(all_series: Iterable[Floats]) -> Floats:
    """Return the median of some series, for the value and in each resample."""
    return np.median(list(all_series), axis=0)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table in Markdown."""
    print(f"\n{title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def print_controls(groups: dict[str, dict[str, Results]]) -> None:
    """Answer questions 1 and 2: what each control leaves of each score."""
    medians, drops, checks = [], [], []
    for group, models in groups.items():
        for score in SCORES if group in (DIRECT, THINKING) else [STATED]:
            names = [f"{group} ({len(models)})", score]
            series = {
                metric: np.array([results[score, metric] for results in models.values()])
                for metric in (*METRICS, *PLAIN_METRICS)
            }
            medians.append(names + [with_interval(median(series[m])) for m in METRICS])
            lost = [with_interval(median(series[RAW] - series[m]), "+") for m in METRICS[1:]]
            drops.append([*names, *lost, count_above(series[BY_DIFFICULTY], 50)])
            plain = [f"{median(series[metric])[0]:.1f}" for metric in PLAIN_METRICS]
            by_family = [f"{family_median(models, score, metric):.1f}" for metric in METRICS]
            checks.append([*names, *plain, " / ".join(by_family)])
    names = ["models", "score"]
    print_table("Median AUROC", [*names, *METRICS], medians)
    header = [*names, "lost to length", "lost to difficulty", "above 50 under difficulty control"]
    print_table("Median points lost to each control", header, drops)
    print_table("Checks", [*names, *PLAIN_METRICS, "median of families"], checks)


def family_median(models: dict[str, Results], score: str, metric: str) -> float:
    """Return the median of the families' medians, in which each family counts once."""
    medians = []
    for members in group_by(models, family).values():
        medians.append(median(models[model][score, metric] for model in members))
    return float(median(medians)[0])


def print_pairs(pairs: dict[str, tuple[Results, Results]]) -> None:
    """Answer question 3: how thinking changes each score in the same weights."""
    whole = [pair for model, pair in pairs.items() if model not in CUT_THINKERS]
    rows = []
    for score in SCORES:
        for metric in METRICS:
            off = np.array([direct[score, metric] for direct, _ in whole])
            on = np.array([thinking[score, metric] for _, thinking in whole])
            means = [f"{series[:, 0].mean():.1f}" for series in (off, on)]
            change = with_interval((on - off).mean(axis=0), "+")
            rows.append([score, metric, *means, change, count_above(on - off, 0)])
    header = ["score", "AUROC", "thinking off", "thinking on", "change", "pairs that rise"]
    print_table(f"Mean of {len(whole)} pairs", header, rows)

    rows = []
    for model, (direct, thinking) in pairs.items():
        keys = [(score, BY_DIFFICULTY) for score in SCORES]
        rows.append([model, *(f"{direct[key][0]:.1f} to {thinking[key][0]:.1f}" for key in keys)])
    print_table("Each pair, difficulty controlled, from off to on", ["model", *SCORES], rows)


def print_choice(group: str, models: dict[str, Results]) -> None:
    """Answer questions 4 and 5: which score has the best raw AUROC in a group of models."""
    raw = {score: np.array([each[score, RAW] for each in models.values()]) for score in SCORES}
    best = max(SCORES, key=lambda score: median(raw[score])[0])
    is_stated_better = raw[STATED][:, :1] > raw[PROBABILITY][:, :1]
    raw["the better confidence"] = np.where(is_stated_better, raw[STATED], raw[PROBABILITY])
    rows = []
    for leader in dict.fromkeys([best, RANK_SUM]):
        for other in raw:
            if other != leader:
                gaps = raw[leader] - raw[other]
                counts = [count_above(gaps, 0), count_above(-gaps, 0)]
                rows.append([f"{leader} minus {other}", with_interval(median(gaps), "+"), *counts])
    header = ["raw AUROC", "median", "clearly higher in", "clearly lower in"]
    print_table(f"The best score of the {group} models is: {best}", header, rows)


def draw(groups: dict[str, dict[str, Results]], path: Path) -> None:
    """Plot each confidence's AUROC across the controls, for each model and each group's median."""
    colours = {DIRECT: "#0072b2", THINKING: "#d55e00"}
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, score in zip(panels, (PROBABILITY, STATED), strict=True):
        for group, colour in colours.items():
            models = groups[group].values()
            values = np.array([[each[score, metric][0] for metric in METRICS] for each in models])
            axes.plot(values.T, color=colour, linewidth=0.6, alpha=0.25)
            label = f"{len(models)} {group} models, and their median"
            axes.plot(median(values), "o-", color=colour, linewidth=2.5, zorder=3, label=label)
        axes.axhline(50, color="grey", linestyle=":", linewidth=1)
        axes.set_title(score.capitalize())
        axes.set_xticks(range(len(METRICS)), [metric.replace(" ", "\n") for metric in METRICS])
        axes.set_xlim(-0.3, 2.3)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("AUROC on MMLU-Pro (50 is chance)")
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    """Run the census on the file that the command line names."""
    parser = argparse.ArgumentParser(description="Measure the confidences of 84 public models.")
    parser.add_argument("answers", type=Path, help="the table that docs/census.md describes")
    parser.add_argument("--plot", type=Path, help="where to save the main plot")
    args = parser.parse_args()

    answers = read_answers(args.answers)
    groups = measure_models(answers)
    print_controls(groups)
    print_pairs(measure_pairs(answers))
    for group in (DIRECT, THINKING):
        print_choice(group, groups[group])
    if args.plot:
        draw(groups, args.plot)


if __name__ == "__main__":
    main()
