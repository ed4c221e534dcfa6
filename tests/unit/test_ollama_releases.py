"""What the Ollama adapter does on releases that cannot be installed for our tests."""

import pytest

from llm_conformance.adapters.ollama import can_import_for_cpu


@pytest.mark.parametrize(
    ("version", "imports"), [("0.9.6", True), ("0.24.0", True), ("0.30.0-rc1", False), ("1.0.0", False)]
)
def test_a_folder_is_imported_only_where_it_runs_on_the_cpu(version, imports):
    assert can_import_for_cpu(version) == imports
