from llm_conformance.harness.workers.pipeline import Loaded, Pipeline

Subject, Route = Loaded, Pipeline
