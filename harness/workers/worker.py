"""The worker process's main program. It runs under any interpreter that has the runtime installed.

It needs only the standard library. Our packages are imported individually from the harness's installation, so
that nothing else in the harness's environment can shadow the runtime.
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
    """Each request names one of these methods."""

    def __init__(self, adapter: types.ModuleType, own_code: list[str], progress: mmap.mmap) -> None:
        sys.modules.update(dict.fromkeys(adapter.ADAPTER.hidden_packages))
        self._adapter = adapter
        self._own_code = tuple(own_code)
        self._progress = progress
        self._loaded: dict[int, Any] = {}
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
        """Load an object. Returns the operations that it supports, including all those in `expected`."""
        loaded = function(**arguments)
        if hasattr(function, "__wrapped__"):  # a context manager
            loaded = self._cleanup.enter_context(loaded)
        self._loaded[handle] = loaded
        supported = [
            function
            for function in operations
            if function in expected or function.operation.when is None or function.operation.when(loaded)
        ]
        for function in list(supported):
            if function.operation.replaces in supported:  # keep its position: the first is the main one
                supported.remove(function)
                supported[supported.index(function.operation.replaces)] = function
        return supported

    def unload(self) -> None:
        self._loaded.clear()
        self._cleanup.close()
        gc.collect()
        gc.freeze()

    def run(self, handle: int, steps: list[Any], inputs: list[Any]) -> list[Any]:
        loaded = self._loaded[handle]
        outputs = []
        for index, value in enumerate(inputs):
            # If this process crashes or hangs, the harness reads from here which input caused it.
            struct.pack_into("q", self._progress, 0, index)
            try:
                for function, takes_loaded, options in steps:
                    value = function(loaded, value, **options) if takes_loaded else function(value, **options)
            except BaseException as error:  # Rust panics are not Exceptions
                if self.is_server_crash(error):
                    raise  # reported as a crash
                value = self.describe_exception(error)
            outputs.append(value)
        return outputs

    def describe_exception(self, error: BaseException) -> Any:
        from llm_conformance.adapters.errors import describe_exception

        adapter = self._adapter.ADAPTER
        return describe_exception(error, self._own_code, adapter.url is not None, adapter.redact)

    def is_server_crash(self, error: BaseException) -> bool:
        """Only a server that the worker started counts. An external one may be unreachable for any reason."""
        return isinstance(error, ConnectionError) and self._adapter.ADAPTER.url is None


def import_package_from_file(name: str, file: str) -> None:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def main(setup: dict[str, Any]) -> None:
    gc.set_threshold(50_000)  # at the default of 700, garbage collection takes a fifth of torch's import time
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # otherwise Ctrl-C would look like the runtime's exception

    # The harness holds the write end of the `lifeline` pipe. When the harness exits, for any reason, this
    # shell kills our process group, including servers. A thread would not do: native code may hold the GIL.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -9 0"], stdin=setup["lifeline"], stdout=2)

    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever a runtime prints goes to the log

    sys.modules["llm_conformance"] = namespace = types.ModuleType("llm_conformance")
    namespace.__path__ = []
    for name, file in setup["packages"].items():
        import_package_from_file(name, file)
    from llm_conformance.harness.workers import wire

    wire.TYPE_TAG_KEY = setup["tag"]
    progress = mmap.mmap(setup["progress"], 8)
    worker = Worker(importlib.import_module(setup["adapter"]), setup["own_code"], progress)
    for line in requests:
        try:
            method, arguments = wire.loads(line)
            reply = wire.dumps(getattr(worker, method)(**arguments))
        except BaseException as error:
            if worker.is_server_crash(error):
                print(f"lost the runtime's server: {error!r}", file=sys.stderr, flush=True)
                os._exit(setup["lost_server"])
            reply = wire.dumps(worker.describe_exception(error))
        replies.write(reply)
        replies.flush()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
