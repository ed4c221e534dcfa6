"""Assembles a finding's scripts from the source that the worker ran. docs/repros.md shows the result."""


class NoScript(Exception):
    """A finding cannot be put into a script. The message says why."""
