"""Runs a claim on many inputs, and reduces those that fail to a few small examples."""
