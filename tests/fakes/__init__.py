"""Adapters that are broken on purpose, to test the suite with."""
