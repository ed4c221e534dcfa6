from llm_conformance.harness.workers.runtime import Runtime as Runtime
