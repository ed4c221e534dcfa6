"""Why something was not judged. The messages are shown to the user as they are."""


class UsageError(Exception):
    """An option, or a file that it names, is wrong."""


class Missing(Exception):
    """A runtime is not installed. The message says how to get it."""


class CannotJudge(Exception):
    """A fault on our side, which must never become a finding."""
