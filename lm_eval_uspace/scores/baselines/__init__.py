"""The scores that `uspace score` adds to a run. See docs/baselines.md.

A new one is one module here, with a `Method` under `@register`.
"""
