"""Helpers and data for mutants.py."""
