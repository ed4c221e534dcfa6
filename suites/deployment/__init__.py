"""Checks of a running server with the real model, whose output cannot be chosen."""
