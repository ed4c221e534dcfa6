"""Turns options into results: plans a run's cells, judges them, and decides the exit status."""
