"""The only part of the harness that a suite may import."""

from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import (
    ClaimOptions,
    Failure,
    classify_text_change,
    default_failure_summary,
    equals_expected,
    expect_any_result,
    is_subsequence,
    returns_without_raising,
)
from llm_conformance.harness.options import Effort
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.harness.rules import rule
from llm_conformance.harness.search.disk_cache import disk_cached, memoize_with_disk_cache_key
from llm_conformance.harness.search.sources import (
    FindFirstFailingInput,
    Generated,
    Given,
    Sequences,
    Shrinker,
    Source,
    Subset,
    Sweep,
    cut,
    without_duplicates,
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
    "FindFirstFailingInput",
    "Generated",
    "Given",
    "Loaded",
    "NotJudged",
    "Pipeline",
    "Runtime",
    "Sequences",
    "Settings",
    "Shrinker",
    "Source",
    "Status",
    "Subset",
    "Sweep",
    "classify_text_change",
    "cut",
    "default_failure_summary",
    "disk_cached",
    "equals_expected",
    "expect_any_result",
    "is_subsequence",
    "memoize_with_disk_cache_key",
    "returns_without_raising",
    "rule",
    "without_duplicates",
]
