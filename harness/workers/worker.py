"""The program that a worker runs, under any interpreter that has the runtime.

It needs only the standard library. Our own packages are imported from where the harness has
them, one by one, so that nothing else of the harness's environment can shadow the runtime.
"""

from __future__ import annotations

import sys

if __name__ == "__main__" and not getattr(sys.flags, "safe_path", False):
    del sys.path[0]  # this folder, whose modules could shadow a runtime's

import contextlib
import gc
import importlib.metadata
import importlib.util
import json
import mmap
import os
import signal
import struct
import subprocess
import types
from pathlib import Path
from typing import Any


class Worker:
    """A request is answered by the method of its name."""

    def __init__(self, adapter: types.ModuleType, own_code: list[str], progress: mmap.mmap) -> None:
        self._adapter = adapter
        self._own_code = tuple(own_code)
        self._progress = progress
        self._held: dict[int, Any] = {}
        self._cleanup = contextlib.ExitStack()

    def identify(self, program: str) -> list[str] | None:
        adapter = self._adapter.ADAPTER
        if adapter.identify:
            return list(adapter.identify(program))
        spec = importlib.util.find_spec(adapter.module)
        if spec is None or spec.origin is None:
            return None
        return [importlib.metadata.version(adapter.requirements[0]), str(Path(spec.origin).parent)]

    def call(self, function: Any, arguments: dict[str, Any]) -> Any:
        return function(**arguments)

    def load(
        self,
        handle: int,
        function: Any,
        arguments: dict[str, Any],
        operations: list[Any],
        expected: list[Any],
    ) -> list[Any]:
        """Load something, and return those of the operations that it offers, or is `expected` to."""
        loaded = function(**arguments)
        if hasattr(function, "__wrapped__"):  # a context manager
            loaded = self._cleanup.enter_context(loaded)
        self._held[handle] = loaded
        offered = [
            each
            for each in operations
            if each in expected or each.operation.when is None or each.operation.when(loaded)
        ]
        for function in list(offered):
            if function.operation.replaces in offered:  # in its place, since the first is the main one
                offered.remove(function)
                offered[offered.index(function.operation.replaces)] = function
        return offered

    def unload(self) -> None:
        self._held.clear()
        self._cleanup.close()
        gc.collect()
        gc.freeze()

    def run(self, handle: int, steps: list[Any], inputs: list[Any]) -> list[Any]:
        loaded = self._held[handle]
        outputs = []
        for index, value in enumerate(inputs):
            # Should this process die or stall, the harness reads here which input did it.
            struct.pack_into("q", self._progress, 0, index)
            try:
                for function, takes_loaded, options in steps:
                    value = function(loaded, value, **options) if takes_loaded else function(value, **options)
            except BaseException as error:  # Rust panics are not Exceptions
                if self.has_lost_server(error):
                    raise  # which is a crash
                value = self.describe(error)
            outputs.append(value)
        return outputs

    def describe(self, error: BaseException) -> Any:
        from llm_conformance.adapters.errors import describe

        adapter = self._adapter.ADAPTER
        return describe(error, self._own_code, adapter.url is not None, adapter.redact)

    def has_lost_server(self, error: BaseException) -> bool:
        """One that the worker started. Someone else's may be out of reach for any reason."""
        return isinstance(error, ConnectionError) and self._adapter.ADAPTER.url is None


def import_from(name: str, file: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main(setup: dict[str, Any]) -> None:
    gc.set_threshold(50_000)  # at the usual 700, collecting is a fifth of the time to import torch
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # or an interrupt from outside would pass for an exception

    # The harness holds the other end of the lifeline. However it ends, this shell then kills our
    # process group, servers included. A thread could not: native code may never release the GIL.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=setup["lifeline"], stdout=2)

    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a runtime prints goes to the log

    sys.modules["llm_conformance"] = namespace = types.ModuleType("llm_conformance")
    namespace.__path__ = []
    for name, file in setup["packages"].items():
        import_from(name, file)
    from llm_conformance.harness.workers import wire

    wire.TAG = setup["tag"]
    progress = mmap.mmap(setup["progress"], 8)
    worker = Worker(importlib.import_module(setup["adapter"]), setup["own_code"], progress)
    for line in requests:
        try:
            method, arguments = wire.loads(line)
            reply = wire.dumps(getattr(worker, method)(**arguments))
        except BaseException as error:
            if worker.has_lost_server(error):
                print(f"lost the runtime's server: {error!r}", file=sys.stderr, flush=True)
                os._exit(setup["lost_server"])
            reply = wire.dumps(worker.describe(error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
