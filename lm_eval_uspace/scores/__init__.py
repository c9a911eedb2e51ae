"""The uncertainty scores. A higher score always means that the answer is more likely wrong.

`registry.py` holds the table of scores, and `compute.py` applies it to an answer. `single_pass.py`
and `choices.py` define the scores that come with every run, and `baselines/` those that `uspace
score` adds. `studies/` holds the experiments of `uspace study`. Users' own scores come in through
`user_formula.py` and `plugins.py`, and `replayed.py` computes those that need each token's 20
likeliest candidates or its hidden state.

A module registers its scores when it is imported, so this package imports all such modules.
"""

from importlib import import_module

# The modules that register scores, in the order in which tables list their scores. None of them
# may import torch at its top, since making a report must work without loading it.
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
for _module_name in MODULES:
    import_module(f"{__name__}.{_module_name}")
