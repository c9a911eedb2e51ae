"""AUROC and its kin, length control and the bootstrap: arrays in, numbers out.

"Wrong" is the positive class, and a higher score means more likely wrong. See docs/statistics.md.
"""

from lm_eval_uspace.analysis.stats.intervals import Comparison, Interval, compare, interval
from lm_eval_uspace.analysis.stats.metrics import auprc, aurc, auroc, length_controlled, prr

__all__ = [
    "Comparison",
    "Interval",
    "auprc",
    "aurc",
    "auroc",
    "compare",
    "interval",
    "length_controlled",
    "prr",
]
