"""Assembles a finding's repro scripts from the source code that the worker ran. See docs/repros.md."""


class ScriptError(Exception):
    """A repro script cannot be generated for a finding. The message says why."""
