"""The harness's side of a worker process: start it, ask it, notice its death, end it."""

import contextlib
import importlib
import json
import mmap
import os
import select
import signal
import struct
import subprocess
import tempfile
import time
from pathlib import Path
from types import ModuleType
from typing import Any

from llm_conformance.adapters.errors import Raised
from llm_conformance.harness import PACKAGES
from llm_conformance.harness.workers import wire

WORKER = Path(__file__).with_name("worker.py")
# A model is untrusted data, and a worker has no business on the network.
ENVIRON = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_DISABLE": "1",
}
# On a twin, threads cost more than they give, and other runtimes need the other cores.
ONE_CORE = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
LOST_SERVER = 86  # the status with which a worker ends when its runtime's server is gone
# People, schedulers and the kernel's out-of-memory killer end a process with these. A fault seldom does.
SENT_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class Died(Exception):
    """The worker crashed or stalled on the input at `index`, and is gone."""

    def __init__(self, outcome: Raised, index: int, doubtful: bool) -> None:
        super().__init__(str(outcome))
        self.doubtful = doubtful  # it, or its server, may have been killed from outside
        self.outcome = outcome
        self.index = index


class Process:
    def __init__(self, adapter: ModuleType, python: Path, all_cores: bool = False) -> None:
        self.name: str = adapter.ADAPTER.name
        self._redact = adapter.ADAPTER.redact
        names = [
            name for name in (*PACKAGES, adapter.__name__.partition(".")[0]) if name != "llm_conformance"
        ]
        packages = {name: str(importlib.import_module(name).__file__) for name in names}
        self._resources = contextlib.ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        lifeline, held = os.pipe()
        self._resources.callback(os.close, held)
        with tempfile.TemporaryFile() as progress, os.fdopen(lifeline):
            os.write(progress.fileno(), bytes(8))  # a hole would end in SIGBUS once the disk is full
            self._progress = self._resources.enter_context(mmap.mmap(progress.fileno(), 8))
            setup = {
                "adapter": adapter.__name__,
                "packages": packages,
                "own_code": [file.removesuffix("__init__.py") for file in packages.values()],
                "lifeline": lifeline,
                "progress": progress.fileno(),
                "tag": wire.TAG,
                "lost_server": LOST_SERVER,
            }
            self._process = subprocess.Popen(
                [python, WORKER, json.dumps(setup)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[lifeline, progress.fileno()],
                env=({} if all_cores else ONE_CORE) | os.environ | ENVIRON | dict(adapter.ADAPTER.environ),
                start_new_session=True,
            )
        self._received = bytearray()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, method: str, patience: float, **arguments: Any) -> Any:
        """`patience` is how many seconds the worker may spend on one input."""
        assert self._process.stdin
        struct.pack_into("q", self._progress, 0, 0)
        with contextlib.suppress(BrokenPipeError):  # the read finds out why
            self._process.stdin.write(wire.dumps([method, arguments]))
            self._process.stdin.flush()
        return wire.loads(self._read(patience))

    def _read(self, patience: float) -> bytearray:
        assert self._process.stdout
        index, since = self._index(), time.monotonic()
        while (end := self._received.find(b"\n", max(0, len(self._received) - (1 << 20)))) < 0:
            if select.select([self._process.stdout], [], [], min(patience, 0.5))[0]:
                data = os.read(self._process.stdout.fileno(), 1 << 20)
                if not data:
                    raise self._died(Raised("crash", self._last_words()))
                self._received += data
            elif self._process.poll() is not None:  # a child of the worker may keep the pipe open
                raise self._died(Raised("crash", self._last_words()))
            elif self._index() != index:
                index, since = self._index(), time.monotonic()
            elif time.monotonic() - since > patience:
                raise self._died(Raised("hang", f"no answer within {patience:g} s"))
        line, self._received = self._received[:end], self._received[end + 1 :]
        return line

    def _index(self) -> int:
        return struct.unpack_from("q", self._progress)[0]

    def _last_words(self) -> str:
        code = self._process.wait()
        if code == LOST_SERVER:
            return f"the server went away{self.printed()}"
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return f"the process {how}{self.printed()}"

    def printed(self) -> str:
        """The end of the worker's log, as the end of a sentence."""
        size = os.fstat(self._log.fileno()).st_size
        end = os.pread(self._log.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        lines = self._redact(end)[-600:].strip().splitlines()
        return f", after printing: {' / '.join(lines[-3:])}" if lines else ""

    def _died(self, outcome: Raised) -> Died:
        code = self._process.poll() or 0
        died = Died(outcome, self._index(), doubtful=code == LOST_SERVER or -code in SENT_SIGNALS)
        self.close()
        return died

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._process:
            pass  # leaving the block closes the pipes and reaps the worker
        self._resources.close()
