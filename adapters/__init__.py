"""The only code that calls a runtime under test. See docs/adapters.md."""
