"""Metrics such as AUROC, the length control, and bootstrap intervals, on plain NumPy arrays.

"Wrong" is the positive class, and a higher score means more likely wrong. The package knows nothing
of runs or files. The names below are its public interface. The statistical methods are explained in
docs/reference/statistics.md.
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
