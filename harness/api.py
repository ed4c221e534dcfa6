"""The only part of the harness that a suite may import."""

from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import (
    ClaimOptions,
    Failure,
    a_result,
    default_summary,
    is_subsequence,
    kind_of_change,
    returns,
    same,
)
from llm_conformance.harness.options import Effort
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.harness.rules import rule
from llm_conformance.harness.search.disk_cache import cached_with_key, disk_cached
from llm_conformance.harness.search.sources import (
    FirstFailing,
    Generated,
    Given,
    Sequences,
    Source,
    Sweep,
    cut,
    unique,
)
from llm_conformance.harness.settings import Settings
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.pipeline import RuntimeView as Runtime
from llm_conformance.reports.results import Status

__all__ = [
    "Check",
    "ClaimOptions",
    "Effort",
    "Failure",
    "FirstFailing",
    "Generated",
    "Given",
    "Loaded",
    "NotJudged",
    "Pipeline",
    "Runtime",
    "Sequences",
    "Settings",
    "Source",
    "Status",
    "Sweep",
    "a_result",
    "cached_with_key",
    "cut",
    "default_summary",
    "disk_cached",
    "is_subsequence",
    "kind_of_change",
    "returns",
    "rule",
    "same",
    "unique",
]
