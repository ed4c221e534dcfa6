"""The only part of the harness that a suite may import."""

from llm_conformance.harness.check import Check
from llm_conformance.harness.claim import (
    ClaimOptions,
    Failure,
    a_result,
    is_within,
    kind_of_change,
    plain_summary,
    returns,
    same,
)
from llm_conformance.harness.options import Effort
from llm_conformance.harness.outcomes import NotJudged
from llm_conformance.harness.rules import rule
from llm_conformance.harness.search.disk_cache import disk_cached, named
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
    "cut",
    "disk_cached",
    "is_within",
    "kind_of_change",
    "named",
    "plain_summary",
    "returns",
    "rule",
    "same",
    "unique",
]
