"""The part of a script that starts a server and connects to it, and the same as a shell command.

A server is described by the `server` mapping of the adapter's Load: see adapters/shared/served.py.
"""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from llm_conformance.fixtures.assets import Asset
from llm_conformance.harness.repro import make_model, script
from llm_conformance.harness.repro.case import ReproCase
from llm_conformance.harness.repro.literals import LINE_WIDTH, literal
from llm_conformance.harness.repro.origins import AssetOrigins

SHELL_PORT = "${PORT:-8000}"
JSON_HEADER = '"Content-Type": "application/json"'
WAIT_UNTIL_READY = """\
while server.poll() is None and (socket.socket().connect_ex(("127.0.0.1", port)) or \
send({port}"/health").status == 503):
    time.sleep(0.2)  # until it listens, and has loaded the model"""


@dataclass(frozen=True)
class Source:
    """Python source that stands for a value inside a literal."""

    text: str


def source_of(value: Any) -> str:
    return literal(value, lambda source: source.text)


def wrapped(opening: str, items: Iterable[str], closing: str) -> list[str]:
    lines = [opening]
    for item in items:
        if lines[-1] != opening and len(lines[-1]) + len(item) > LINE_WIDTH:
            lines[-1:] = [lines[-1].rstrip(), " " * 4]
        lines[-1] += f"{item}, "
    return [*lines[:-1], lines[-1].removesuffix(", ") + closing]


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for block in lines for line in block.split("\n")]


@dataclass(frozen=True)
class Start:
    lines: list[str]  # they define `send`, and leave the server ready
    model_name: Any  # what a request's "model" must be: a text or a Source
    connect: list[str]  # sends `body` to `path`, on a new `connection`
    root: str = ""  # the start of each request's path
    shell_command: str = ""  # starts the server, from the bundle's folder
    shell_url: str = f"http://127.0.0.1:{SHELL_PORT}"
    shell_model_name: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    # Source code for an SDK's client.
    origin: str = 'f"http://127.0.0.1:{port}"'
    api_key: str = '"none"'


def external_server(case: ReproCase, server: Mapping[str, Any], speaks_messages: bool = False) -> Start:
    """A server behind --url. Like our client, the script uses no proxy and follows no redirect."""
    url, key = urlsplit(server["url"].rstrip("/")), literal(server["key_variable"])
    model_name, shell_model_name = server["model"], server["model"]
    if path := script.served_model_path(case):
        model_name = Source(f'os.environ.get("{script.SERVED_MODEL_VARIABLE}", {literal(Path(path).name)})')
    connection_class = "HTTPSConnection" if url.scheme == "https" else "HTTPConnection"
    connect = _connect_lines(case, f"{connection_class}({literal(url.netloc)}", "headers")
    lines = [
        f"headers = {{{JSON_HEADER}}}",
        f'if key := os.environ.get({key}, "").strip():',
        '    headers["Authorization"] = f"Bearer {key}"',
        *(
            ['    headers |= {"x-api-key": key, "anthropic-version": "2023-06-01"}']
            if speaks_messages
            else []
        ),
        "",
        *_send_function(connect),
    ]
    origin = f"{url.scheme}://{url.netloc}"
    return Start(
        lines,
        model_name,
        connect,
        url.path,
        "",
        origin,
        shell_model_name,
        origin=literal(origin),
        api_key='key or "none"',
    )


def launched_server(
    case: ReproCase, server: Mapping[str, Any], origins: AssetOrigins, takes_port: bool = False
) -> Start:
    """The server's model is an asset or a hub id. With `takes_port`, `send` takes a port first."""
    connect = _connect_lines(case, 'HTTPConnection("127.0.0.1", port', f"{{{JSON_HEADER}}}")
    lines = [*_model_lines(server["model"], origins), "", *_send_function(connect, takes_port), ""]
    lines += start_lines(case, server, takes_port)
    in_folder = _needs_own_folder(server)
    return Start(
        lines,
        server["name"] if in_folder else Source("model"),
        connect,
        root="/v1",
        shell_command=_shell_command(case, server, _label(server["model"], origins)),
        shell_model_name=server["name"] if in_folder else _label(server["model"], origins),
        files=server.get("side_files") or {},
    )


def several_servers(case: ReproCase, server: Mapping[str, Any], origins: AssetOrigins) -> list[str]:
    """Defines `send`, and `start(*flags)`, which starts one more server and returns its port."""
    connect = _connect_lines(case, 'HTTPConnection("127.0.0.1", port', f"{{{JSON_HEADER}}}")
    start = [*start_lines(case, server, takes_port=True, more=[Source("*flags")]), "return port"]
    return [
        *_model_lines(server["model"], origins),
        "",
        *_send_function(connect, takes_port=True),
        "",
        "def start(*flags):",
        *indented(start),
    ]


def _connect_lines(case: ReproCase, opening: str, headers: str) -> list[str]:
    return [
        f"connection = http.client.{opening}, timeout={script.timeout_of(case):g})",
        f'connection.request("POST" if body else "GET", path, body and json.dumps(body), {headers})',
    ]


def _send_function(connect: list[str], takes_port: bool = False) -> list[str]:
    signature = f"def send({'port, ' if takes_port else ''}path, body=None):"
    return [signature, *indented([*connect, "return connection.getresponse()"])]


def _label(model: Asset | str, origins: AssetOrigins) -> str:
    return origins.label(model) if isinstance(model, Asset) else model


def _model_lines(model: Asset | str, origins: AssetOrigins) -> list[str]:
    if not isinstance(model, Asset):
        return [f"model = {literal(model)}"]
    lines = ["HERE = pathlib.Path(__file__).resolve().parent"]
    if origins.required:
        usage = f'print("usage: python {origins.usage}", file=sys.stderr)'
        lines += [f"if len(sys.argv) <= {len(origins.required)}:", *indented([usage, "sys.exit(2)"])]
    if origins.built_by_script:
        lines.append(make_model.BUILD_STEP)
    return [*lines, f"model = str(HERE / {literal(origins.label(model))})"]


def _needs_own_folder(server: Mapping[str, Any]) -> bool:
    """Such a server runs as it does in the harness: in a temporary folder, with a copy of the model."""
    texts = [*server["command"], *(server.get("environ") or {}).values()]
    return bool(server.get("side_files")) or any("$STATE" in text for text in texts)


def _copy_name(server: Mapping[str, Any]) -> str:
    """The model's name in the adapter's command."""
    is_file = isinstance(model := server["model"], Asset) and model.path.is_file()
    return server["name"] + (model.path.suffix if is_file else "")


def _environ(case: ReproCase, server: Mapping[str, Any]) -> dict[str, str]:
    environ = {**case.runtime.adapter.environ, **(server.get("environ") or {})}
    if not server.get("program"):
        environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    return environ | ({"HOME": "$STATE"} if _needs_own_folder(server) else {})


def _with_variables(text: str) -> Any:
    """The adapter's $PORT and $STATE become the script's variables."""
    names = {"$PORT": "str(port)", "$STATE": "folder"}
    parts = filter(None, re.split(r"(\$PORT|\$STATE)", text))
    return Source(" + ".join(names.get(part) or literal(part) for part in parts) or '""')


def start_lines(
    case: ReproCase, server: Mapping[str, Any], takes_port: bool, more: Sequence[Source] = ()
) -> list[str]:
    """The server shares the script's output, so its own log shows why a request failed."""
    lines = ['port = socket.create_server(("127.0.0.1", 0)).getsockname()[1]  # a free port']
    program, inherited = Source("sys.executable"), "os.environ"
    if server.get("program"):
        variable = script.program_variable(case)
        program = Source(f'os.environ.get("{variable}", {literal(case.runtime.adapter.program)})')
        # The server would read options from variables such as LLAMA_API_KEY.
        prefix = literal(variable.partition("_")[0] + "_")
        inherited = f"{{k: v for k, v in os.environ.items() if not k.startswith({prefix})}}"
    in_folder, options = _needs_own_folder(server), "env=environ"
    if in_folder:
        copy = "copyfile" if _copy_name(server) != server["name"] else "copytree"
        lines += [
            "folder = tempfile.mkdtemp()",
            "atexit.register(shutil.rmtree, folder, ignore_errors=True)",
            f"shutil.{copy}(model, os.path.join(folder, {literal(_copy_name(server))}))",
            *[f"shutil.copy(HERE / {literal(name)}, folder)" for name in server.get("side_files") or {}],
        ]
        options += ", cwd=folder"
    command = [
        Source("model") if text == _copy_name(server) and not in_folder else _with_variables(text)
        for text in server["command"]
    ]
    environ = {name: _with_variables(value) for name, value in _environ(case, server).items()}
    lines += [
        f"environ = {inherited} | {source_of(environ)}",
        *wrapped("server = subprocess.Popen([", map(source_of, [program, *command, *more]), f"], {options})"),
        "atexit.register(server.terminate)",
        WAIT_UNTIL_READY.format(port="port, " if takes_port else ""),
    ]
    if then := server.get("then"):
        lines.append(f"subprocess.run({source_of([program, *then])}, {options}, check=True)")
    return lines


def _shell_command(case: ReproCase, server: Mapping[str, Any], model: str) -> str:
    def quoted(text: str) -> str:
        """The texts come from the adapter, so any $ in them is meant for the shell to expand."""
        return f'"{text.replace("$PORT", SHELL_PORT)}"' if "$" in text else shlex.quote(text)

    program = case.runtime.adapter.program if server.get("program") else "python"
    if not _needs_own_folder(server):
        words = [model if text == _copy_name(server) else text for text in server["command"]]
        variables = [f"{name}={quoted(value)}" for name, value in (server.get("environ") or {}).items()]
        return " ".join([*(["env", *variables] if variables else []), program, *map(quoted, words)])
    steps = [
        "STATE=$(mktemp -d)",
        f'cp -R {shlex.quote(model)} "$STATE/{_copy_name(server)}"',
        *[f'cp {shlex.quote(name)} "$STATE"' for name in server.get("side_files") or {}],
        'cd "$STATE"',
        " ".join(["export", *(f"{name}={quoted(value)}" for name, value in _environ(case, server).items())]),
    ]
    if then := server.get("then"):
        steps.append(f"{{ (sleep 3; {shlex.join([program, *then])}) & }}")
    return " && ".join([*steps, " ".join([program, *map(quoted, server["command"])])])
