"""Runs a runtime in a process of its own, and makes calls there."""
