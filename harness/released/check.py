from llm_conformance.harness.search.check import Check as Check
