"""The studies of `uspace study`, in which the model reads a run's stored answers again.

`layers.py` reads them at other blocks, and `padding.py` reads them with filler text added.
"""
