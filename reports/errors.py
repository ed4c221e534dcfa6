"""The error of a wrong command. adapters/errors.py has those of a cell."""


class UsageError(Exception):
    """An option, or a file that it names, is wrong."""
