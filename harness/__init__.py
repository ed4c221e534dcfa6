"""Workers, the search, the ledger, the pytest plugin and the command line."""

# The packages whose code decides a verdict. A worker can call plain functions of any of them.
PACKAGES = [f"llm_conformance.{name}" for name in ("fixtures", "adapters", "harness", "suites")]
