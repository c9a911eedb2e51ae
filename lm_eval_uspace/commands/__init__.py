"""The subcommands of `uspace` that need a model."""
