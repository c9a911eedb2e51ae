"""Uncertainty scores. Higher always means more likely wrong.

Importing a module registers its scores, in this order. None of them may import torch at its top.
"""

from importlib import import_module

MODULES = (
    "single_pass",
    "choices",
    "baselines.feature_gaps",
    "baselines.p_true",
    "baselines.semantic_entropy",
    "baselines.sentence_sar",
    "baselines.cocoa",
    "baselines.tokur",
    "baselines.verbal",
)
for _name in MODULES:
    import_module(f"{__name__}.{_name}")
