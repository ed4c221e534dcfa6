"""Runs a pipeline on several inputs at once. Workers run this code."""

from __future__ import annotations

import contextlib
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def run_together(loaded: Any, inputs: list[Any], steps: list[Any]) -> list[list[Any]]:
    """For each input, a list with its output. The list is empty if a step raised an exception."""

    def run(value: Any) -> list[Any]:
        with contextlib.suppress(Exception):
            for function, takes_loaded, options in steps:
                value = function(loaded, value, **options) if takes_loaded else function(value, **options)
            return [value]
        return []

    with ThreadPoolExecutor(len(inputs)) as pool:
        return list(pool.map(run, inputs))
