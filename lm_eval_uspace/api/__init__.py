"""The Python interface for asking a model: `load_model`, and the `Reply` that `ask` returns."""
