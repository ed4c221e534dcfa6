"""The harness's side of a worker process: starts it, sends it requests, and detects crashes and hangs."""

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
from llm_conformance.harness import PACKAGES_IMPORTED_BY_WORKERS
from llm_conformance.harness.workers import wire

WORKER_SCRIPT = Path(__file__).with_name("worker.py")
# A model is untrusted data, and a worker does not need the network.
WORKER_ENV_VARS = {
    "HF_HUB_OFFLINE": "1",
    "USE_HUB_KERNELS": "NO",
    "TOKENIZERS_PARALLELISM": "false",
    "TQDM_DISABLE": "1",
}
# On a tiny model, threads cost more time than they save, and other runtimes need the cores.
SINGLE_THREAD_ENV_VARS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
# With these, glibc's heap uses huge pages, which makes loading a tokenizer about a tenth faster.
ALLOCATOR_ENV_VARS = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216"}
SERVER_LOST_EXIT_CODE = 86  # the worker exits with this when its runtime's server has died
# Users, schedulers and the kernel's out-of-memory killer send these signals. A bug rarely causes them.
EXTERNAL_KILL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


class WorkerDied(Exception):
    """The worker crashed or hung on the input at `index`, and is no longer running."""

    def __init__(self, outcome: Raised, index: int, maybe_killed_externally: bool) -> None:
        super().__init__(str(outcome))
        self.maybe_killed_externally = maybe_killed_externally  # true of the worker or of its server
        self.outcome = outcome
        self.index = index


class WorkerProcess:
    def __init__(self, adapter: ModuleType, python: Path, all_cores: bool = False) -> None:
        self.name: str = adapter.ADAPTER.name
        self._redact = adapter.ADAPTER.redact
        names = [
            name
            for name in (*PACKAGES_IMPORTED_BY_WORKERS, adapter.__name__.partition(".")[0])
            if name != "llm_conformance"
        ]
        packages = {name: str(importlib.import_module(name).__file__) for name in names}
        self._resources = contextlib.ExitStack()
        self._log = self._resources.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        lifeline, lifeline_writer = os.pipe()
        self._resources.callback(os.close, lifeline_writer)
        with tempfile.TemporaryFile() as progress, os.fdopen(lifeline):
            os.write(progress.fileno(), bytes(8))  # writing to a sparse mapping raises SIGBUS on a full disk
            self._progress = self._resources.enter_context(mmap.mmap(progress.fileno(), 8))
            setup = {
                "adapter": adapter.__name__,
                "packages": packages,
                "own_code": [file.removesuffix("__init__.py") for file in packages.values()],
                "lifeline": lifeline,
                "progress": progress.fileno(),
                "tag": wire.TYPE_TAG_KEY,
                "lost_server": SERVER_LOST_EXIT_CODE,
            }
            defaults = ALLOCATOR_ENV_VARS | ({} if all_cores else SINGLE_THREAD_ENV_VARS)
            self._process = subprocess.Popen(
                [python, WORKER_SCRIPT, json.dumps(setup)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                pass_fds=[lifeline, progress.fileno()],
                env=defaults | os.environ | WORKER_ENV_VARS | dict(adapter.ADAPTER.environ),
                start_new_session=True,
            )
        self._received = bytearray()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def request(self, method: str, timeout: float, **arguments: Any) -> Any:
        """Call a method of the worker. `timeout` is the time allowed for each input, in seconds."""
        assert self._process.stdin
        struct.pack_into("q", self._progress, 0, 0)
        with contextlib.suppress(BrokenPipeError):  # reading the reply reports the cause
            self._process.stdin.write(wire.dumps([method, arguments]))
            self._process.stdin.flush()
        return wire.loads(self._read_reply(timeout))

    def _read_reply(self, timeout: float) -> bytearray:
        assert self._process.stdout
        index, last_progress = self._current_input_index(), time.monotonic()
        while (end := self._received.find(b"\n", max(0, len(self._received) - (1 << 20)))) < 0:
            if select.select([self._process.stdout], [], [], min(timeout, 0.5))[0]:
                data = os.read(self._process.stdout.fileno(), 1 << 20)
                if not data:
                    raise self._close_and_build_died_error(Raised("crash", self._describe_exit()))
                self._received += data
            elif self._process.poll() is not None:  # a child of the worker may keep the pipe open
                raise self._close_and_build_died_error(Raised("crash", self._describe_exit()))
            elif self._current_input_index() != index:
                index, last_progress = self._current_input_index(), time.monotonic()
            elif time.monotonic() - last_progress > timeout:
                raise self._close_and_build_died_error(Raised("hang", f"no answer within {timeout:g} s"))
        line, self._received = self._received[:end], self._received[end + 1 :]
        return line

    def _current_input_index(self) -> int:
        return struct.unpack_from("q", self._progress)[0]

    def _describe_exit(self) -> str:
        """Ledger signatures match this text, so its wording must not change."""
        code = self._process.wait()
        if code == SERVER_LOST_EXIT_CODE:
            return f"the server went away{self.last_log_lines_clause()}"
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        return f"the process {how}{self.last_log_lines_clause()}"

    def last_log_lines_clause(self) -> str:
        """The last lines of the worker's log, as a clause to append to an error message."""
        size = os.fstat(self._log.fileno()).st_size
        end = os.pread(self._log.fileno(), 4096, max(0, size - 4096)).decode(errors="replace")
        lines = self._redact(end)[-600:].strip().splitlines()
        return f", after printing: {' / '.join(lines[-3:])}" if lines else ""

    def _close_and_build_died_error(self, outcome: Raised) -> WorkerDied:
        code = self._process.poll() or 0
        died = WorkerDied(
            outcome,
            self._current_input_index(),
            maybe_killed_externally=code == SERVER_LOST_EXIT_CODE or -code in EXTERNAL_KILL_SIGNALS,
        )
        self.close()
        return died

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with contextlib.suppress(BrokenPipeError), self._process:
            pass  # leaving the block closes the pipes and reaps the worker
        self._resources.close()
