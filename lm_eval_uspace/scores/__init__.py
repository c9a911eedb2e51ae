"""The uncertainty scores. A higher score always means that the answer is more likely wrong.

- `registry.py` holds the table of all scores, and `compute.py` computes scores for an answer.
- `single_pass.py` and `choices.py` define the scores that come with every run.
- `baselines/` defines the scores that `uspace score` adds.
- `studies/` holds the experiments of `uspace study`.
- `user_formula.py` and `plugins.py` load the scores that users write.
- `replayed.py` computes the users' scores that need rich signals.

A module registers its scores when it is imported, so this package imports all such modules.
"""

from importlib import import_module

# The modules that register scores, in the order in which tables list their scores. None of them
# may import torch at module level, since making a report must work without loading torch.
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
