"""The one exception that stands for a mistake that the user can mend."""


class UspaceError(ValueError):
    """Bad input or settings. The message names the cause and the fix."""
