"""Runs properties on runtimes: workers, the search, the ledger, pytest and the command line."""
