"""Helpers for the rules that check a model's files."""
