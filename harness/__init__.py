"""Workers, the search, the ledger, the pytest plugin and the command line."""

# The packages whose code decides the results. A worker can call any top-level function in them.
PACKAGES_IMPORTED_BY_WORKERS = [
    f"llm_conformance.{name}" for name in ("fixtures", "adapters", "harness", "suites")
]
