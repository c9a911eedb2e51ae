"""Everything about a model that runs on local weights.

`spec.py` describes a model without loading it, and `loading.py` loads it. `engine/` generates and
replays tokens. `lens/` makes the basis that U-Space's scores are measured in.
"""
