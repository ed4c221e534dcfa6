from llm_conformance.harness.search.trial import Trials as Trials
