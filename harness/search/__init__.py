"""Puts inputs to a claim, and turns those that fail into a few small ones."""
