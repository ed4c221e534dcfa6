pytest_plugins = ["llm_conformance.harness.plugin"]
