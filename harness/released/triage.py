from llm_conformance.harness.search.triage import Triage as Triage
