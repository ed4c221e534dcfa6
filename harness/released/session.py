from llm_conformance.harness.run.session import Session as Session
