"""Runs each runtime in its own worker process, and calls functions there."""
