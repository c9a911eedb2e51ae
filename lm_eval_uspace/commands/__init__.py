"""The subcommands of `uspace`, one module each."""
