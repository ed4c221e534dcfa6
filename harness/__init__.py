"""Workers, the search, the ledger, the pytest plugin and the command line."""

from pathlib import Path

# The packages whose code decides a verdict. A worker can call plain functions of any of them.
PACKAGES = [f"llm_conformance.{name}" for name in ("fixtures", "adapters", "harness", "suites")]

__path__.append(
    str(Path(__file__).with_name("released"))
)  # so that `harness.check` and the like still import
