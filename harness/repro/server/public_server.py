"""The server of a finding, started with the public model in place of the scripted one."""

import contextlib
import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from llm_conformance.adapters.errors import CannotJudge, Raised, Unsupported
from llm_conformance.adapters.values import Body
from llm_conformance.fixtures.assets import Asset, cache_folder
from llm_conformance.fixtures.conversions.public_model import HUB_ID, public_gguf, public_model
from llm_conformance.fixtures.model import Model
from llm_conformance.fixtures.scripted.control_words import script_encoder
from llm_conformance.fixtures.vocabulary import vocabulary_of
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.server.exchange import Exchange, ServerCase
from llm_conformance.harness.workers.handles import PipelineStep
from llm_conformance.harness.workers.pipeline import Loaded, Pipeline
from llm_conformance.harness.workers.runtime import Runtime
from llm_conformance.reports.formats import write_atomically

# The model is confident of its answers to these, which start without a space.
PROMPTS: dict[str, Body] = {
    "completions": {"prompt": "spring summer autumn winter\n" * 3},
    **{name: {"messages": [{"role": "user", "content": "Hi"}]} for name in ("chat", "responses", "messages")},
}
ANSWER_TOKENS = 12
_SERVERS: dict[Runtime, dict[str, Loaded]] = {}  # by their set-up


@dataclass
class PublicServer:
    case: ReproCase
    original: ServerCase

    def greedy_answer(self, operation: str) -> tuple[list[str], bool]:
        """The text of each of its tokens, and whether a stop token ended it."""
        reply = self._output(
            operation, [PROMPTS[operation] | {"temperature": 0, "max_tokens": ANSWER_TOKENS}]
        )
        if isinstance(reply, Raised):
            return [], False
        tokens = map(vocabulary_of(self.model).token_text, script_encoder(self.model)(reply["text"]))
        answer = list(tokens)
        return answer, reply["finish_reason"] == "stop" and len(answer) < ANSWER_TOKENS

    def send(
        self,
        operation: str,
        requests: list[Body],
        expected: Any,
        comment: str = "",
        readers: tuple[PipelineStep, ...] = (),
    ) -> ServerCase:
        tested = Exchange(operation, requests, readers or self.original.tested.readers)
        return replace(
            self.original,
            # A server that takes a folder can download it itself, unless it must be copied first.
            server={**self.original.server, "model": self._files if self._needs_files else HUB_ID},
            tested=tested,
            expected=expected,
            actual=tested.read(self._output(operation, requests)),
            comments=(comment,) if comment else (),
        )

    @property
    def _needs_files(self) -> bool:
        return self._files is not self.model.folder

    @cached_property
    def model(self) -> Model:
        if self.original.server.get("side_files") and not self._takes_gguf:
            raise Unsupported("the script would have to copy the public model's folder")
        if (model := public_model()) is None:
            raise Unsupported(f"{HUB_ID} is not available")
        return model

    @property
    def _takes_gguf(self) -> bool:
        return bool(self.original.server["model"].path.suffix == ".gguf")

    @cached_property
    def _files(self) -> Asset:
        assert self.model.folder
        return public_gguf(self.model) if self._takes_gguf else self.model.folder

    def _output(self, operation: str, requests: list[Body]) -> Any:
        """The client's output. Real weights are slow, so it is kept on disk for each build of the runtime."""
        runtime, server = self.case.runtime, self.original.server
        build = [runtime.name, runtime.version, runtime.path, str(runtime.environment.python)]
        setup = json.dumps([build, self.model.revision, server["command"], server.get("side_files")])
        digest = hashlib.sha256(json.dumps([setup, operation, requests]).encode()).hexdigest()
        file = cache_folder() / "public-model" / f"{digest[:32]}.json"
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = json.loads(file.read_bytes())
            return Raised(*stored["raised"]) if "raised" in stored else stored["output"]
        output = self._ask_server(setup, operation, requests)
        if isinstance(output, Raised) and output.type == "hang":
            raise CannotJudge("the public model is too slow on this machine")
        stored = (
            {"raised": [output.type, output.message]} if isinstance(output, Raised) else {"output": output}
        )
        with contextlib.suppress(OSError):
            write_atomically(file, json.dumps(stored).encode())
        return output

    def _ask_server(self, setup: str, operation: str, requests: list[Body]) -> Any:
        """One server, started on first use, answers for all findings of the runtime."""
        scripted, servers = (
            self.case.failure.claim.pipeline.loaded,
            _SERVERS.setdefault(self.case.runtime, {}),
        )
        if setup not in servers:
            load = replace(scripted.load, arguments={**scripted.load.arguments, "model": self._files})
            servers[setup] = replace(scripted, load=load, model=self.model, stand_in=None)
        [function] = [function for function in scripted.functions if function.__name__ == operation]
        pipeline = Pipeline(servers[setup]).then(function)
        if operation not in PROMPTS:
            return pipeline(requests)
        return pipeline.using(stream=bool(requests[0].get("stream")))(requests[0])
