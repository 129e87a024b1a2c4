"""The one error that is the user's to mend."""


class UsageError(Exception):
    """A bad setting, resource or file. Its text names the cause and the remedy."""
