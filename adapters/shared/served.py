"""What a server adapter's provider returns: how to launch the server, in a run and in a repro script."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from llm_conformance.adapters.protocol import Load
from llm_conformance.adapters.shared.launcher import NAME, launch

if TYPE_CHECKING:
    from llm_conformance.fixtures.assets import Asset

LOOPBACK = ("--host", "127.0.0.1", "--port", "$PORT")
SCRIPTED_MODEL_NOTE = (
    "Servers ran a tiny test model: the real tokenizer and chat template, "
    "with weights whose output we control."
)
# A process that the server spawns runs this file too, under another name.
STARTER_SCRIPT = """\
import gc, runpy, sys
gc.set_threshold(50_000)
sys.modules.update(dict.fromkeys({hidden}))
if __name__ == "__main__":
    runpy.run_module("{module}", run_name="__main__")
"""


@dataclass(frozen=True)
class ServerLoad(Load):
    """A Load whose repro scripts start or reach a server, and send it plain HTTP requests."""

    # The result of `server_command`, or else an external server's `url`, `model` and `key_variable`.
    server: Mapping[str, Any] = field(default_factory=dict)
    # For operations that start servers themselves. It is called as template(operation, input, actual,
    # expected, relation_keywords), and returns the script's last lines, or none if it does not fit the case.
    # They can use `model`, `start(*flags)`, which returns a port, and `send(port, path, body)`.
    template: Callable[..., list[str]] | None = field(default=None, compare=False)


def server_command(model: Asset, command: Sequence[str], **arguments: Any) -> dict[str, Any]:
    """Takes the arguments of `running_server`."""
    return {"model": model, "name": NAME, "command": list(command), **arguments}


def launched(
    model: Asset,
    command: Sequence[str],
    *notes: str,
    log_flags: Sequence[str] = (),
    hidden_packages: Sequence[str] = (),
    concurrency: int = 1,
    slowness: int = 3,
    **arguments: Any,
) -> Load:
    """A Load that starts a server. The other keyword arguments are passed to `running_server`.

    Repro scripts leave out the `log_flags`, which make the server write its log to a file, and do not hide
    the `hidden_packages` from a `python -m` command, which only makes it start sooner.
    """
    launch_options = {"model": model, "command": [*command, *log_flags], **arguments}
    if hidden_packages:
        _, module, *flags = command
        starter = STARTER_SCRIPT.format(hidden=list(hidden_packages), module=module)
        launch_options |= {"command": ["start.py", *flags], "side_files": {"start.py": starter}}
    return ServerLoad(
        launch,
        launch_options,
        (SCRIPTED_MODEL_NOTE, *notes),
        memoize=True,
        concurrency=concurrency,
        slowness=slowness,
        server=server_command(model, command, **arguments),
    )
