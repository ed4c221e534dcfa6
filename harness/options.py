"""The options of a run, declared once for pytest and for the command line."""

import argparse
import os
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeVar

from llm_conformance.adapters.http_protocols import PROTOCOLS
from llm_conformance.adapters.protocol import Adapter, Url
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.destinations import (
    DEFAULT_REPORT_FOLDER,
    raise_if_output_overwrites_baseline,
    resolve_report_folder,
)
from llm_conformance.reports.errors import UsageError

T = TypeVar("T")


class Effort(StrEnum):
    QUICK = "quick"
    DEFAULT = "default"
    NIGHTLY = "nightly"

    def pick(self, quick: T, default: T, nightly: T) -> T:
        return {Effort.QUICK: quick, Effort.DEFAULT: default, Effort.NIGHTLY: nightly}[self]

    def scale(self, examples: int) -> int:
        return max(1, round(examples * self.pick(0.25, 1, 10)))


@dataclass(frozen=True)
class Options:
    models: tuple[str, ...] = ()
    runtimes: tuple[str, ...] = ()  # each NAME or NAME==VERSION
    properties: tuple[str, ...] = ()
    protocols: tuple[str, ...] = ()  # none means all that a server offers
    # Where runtimes are, by their names.
    pythons: Mapping[str, Path] = field(default_factory=dict)
    programs: Mapping[str, Path] = field(default_factory=dict)
    checkouts: Mapping[str, Path] = field(default_factory=dict)
    urls: Mapping[str, str] = field(default_factory=dict)
    server: str = ""  # NAME or NAME==VERSION of what is behind --url
    reference: Path | None = None
    gguf: Path | None = None
    base: str | None = None
    source: str | None = None
    revision: str | None = None  # a hub model's commit, from a stored case
    effort: Effort = Effort.DEFAULT
    seed: int = 0
    known: tuple[Path, ...] = ()
    no_known: bool = False
    real_weights: bool = False
    device: str = "cpu"
    dtype: str = "float32"
    timeout: float = 120
    out: Path = DEFAULT_REPORT_FOLDER
    strict: bool = False
    shard: tuple[int, int] = (1, 1)  # (this shard, number of shards)
    baseline: Path | None = None
    fix: Path | None = None

    @property
    def budget(self) -> dict[str, int]:
        """What a run may spend on each real model behind a URL, apart from `serve.context`."""
        return {
            "requests": self.effort.pick(300, 300, 3000),
            "tokens": self.effort.pick(75, 150, 1500) * 1000,
        }

    @property
    def longest_prompt(self) -> int | None:
        """In the search for the context limit. Each is a little more than a limit that servers often have."""
        return self.effort.pick(4096 + 128, 131_072 + 128, None)


def _repeatable(metavar: str, help: str) -> dict[str, Any]:
    return {"action": "append", "default": [], "metavar": metavar, "help": f"{help} (repeatable)"}


ARGUMENTS: dict[str, dict[str, Any]] = {
    "--runtime": _repeatable(
        "NAME[==VERSION]",
        "a runtime to judge; default: all that are installed, except Ollama, vLLM and LiteLLM",
    ),
    "--property": _repeatable("ID", "a property or a suite; default: all"),
    "--protocol": _repeatable("NAME", f"one of {', '.join(PROTOCOLS)}; default: all that a server offers")
    | {"choices": list(PROTOCOLS)},
    "--server": {
        "metavar": "NAME[==VERSION]",
        "help": "the runtime behind --url, so that its known faults apply",
    },
    "--reference": {"metavar": "FILE", "help": "compare the server at --url with this output of `record`"},
    "--gguf": {"metavar": "FILE", "help": "your own GGUF conversion, to compare with the model"},
    "--base": {"metavar": "MODEL", "help": "the model that it was fine-tuned from, to check what changed"},
    "--source": {"metavar": "MODEL", "help": "the model or adapter that it was converted or merged from"},
    "--effort": {"choices": [*map(str, Effort)], "default": "default", "help": "how many inputs to try"},
    "--seed": {"type": int, "metavar": "N", "help": "default: 0, or random with --effort nightly"},
    "--known": _repeatable("FILE", "a ledger of known failures to add"),
    "--no-known": {"action": "store_true", "help": "report known faults as new ones"},
    "--baseline": {"metavar": "FILE", "help": "an earlier results.json: fail only on new or worse faults"},
    "--fix": {"metavar": "DIR", "help": "write corrected copies of the model's small files there"},
    "--real-weights": {"action": "store_true", "help": "run the real checkpoint instead of a tiny stand-in"},
    "--device": {"default": Options.device, "help": "cpu (default), cuda or mps"},
    "--dtype": {"choices": ["float32", "float16", "bfloat16"], "default": Options.dtype},
    "--timeout": {
        "type": float,
        "default": Options.timeout,
        "metavar": "SECONDS",
        "help": "a call that takes longer is a hang (default: %(default)s)",
    },
    "--shard": {"default": "1/1", "metavar": "I/N", "help": "judge only the Ith of N equal parts of the run"},
    "--out": {
        "metavar": "DIR",
        "help": f"default: {DEFAULT_REPORT_FOLDER}, or the cache folder if run inside a model's folder",
    },
}


def places() -> dict[str, dict[str, Any]]:
    """The options that give a runtime's interpreter, binary or URL. The adapters declare them."""
    found = {"--python": _repeatable("NAME=PATH", "run this runtime under this interpreter")}
    for adapter in _adapters():
        if adapter.program:
            found[f"--{adapter.program}"] = {"metavar": "PATH", "help": f"use this {adapter.program} binary"}
        if adapter.converter:
            found[adapter.checkout_option] = {
                "metavar": "DIR",
                "help": f"a checkout of {adapter.name}, whose converter is then tested",
            }
        if adapter.url:
            found[adapter.url.option] = {
                "metavar": "URL",
                "help": f"judge the server there, as {adapter.name}",
            }
    return found


def _adapters() -> list[Adapter]:
    return [module.ADAPTER for module in installed_adapters().values()]


def add_arguments(add: Callable[..., Any], arguments: Mapping[str, dict[str, Any]] | None = None) -> None:
    for flag, settings in (arguments or ARGUMENTS | places()).items():
        add(flag, **settings)


def _value(parsed: argparse.Namespace, flag: str) -> Any:
    return getattr(parsed, flag[2:].replace("-", "_"))


def as_flags(parsed: argparse.Namespace) -> list[str]:
    """The flags that parse to these values again."""
    flags = []
    for flag in ARGUMENTS | places():
        value = _value(parsed, flag)
        if isinstance(value, bool):
            if value:
                flags.append(flag)
        elif value is not None:
            flags += [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
    return flags


def read_options(parsed: argparse.Namespace, strict: bool) -> Options:
    effort = Effort(parsed.effort)
    if parsed.gguf and len(parsed.model) != 1:
        raise UsageError("--gguf needs exactly one model to compare the GGUF file with.")
    if parsed.fix and len(set(parsed.model)) != 1:
        raise UsageError("--fix works on one model at a time: name exactly one.")
    if parsed.known and parsed.no_known:
        raise UsageError("--known and --no-known cannot be used together.")
    if not parsed.timeout > 0:  # this also rejects NaN
        raise UsageError("--timeout must be more than 0 seconds.")
    for runtime in parsed.runtime:
        check_runtime_name(runtime.partition("==")[0])
    where = read_places(parsed)
    for flag in ("--server", "--reference"):
        if _value(parsed, flag) and not where["urls"]:
            raise UsageError(f"{flag} is for a running server: pass its address with --url.")
    if parsed.server:
        check_runtime_name(parsed.server.partition("==")[0])
        if not re.fullmatch(r"[^=]+(==b?\d+(\.\d+)*)?", parsed.server):
            raise UsageError(
                f"--server takes NAME or NAME==VERSION, as in vllm==0.36.0, and not {parsed.server!r}."
            )
    by_url = [name for name in where["urls"] if installed_adapters()[name].ADAPTER.on_demand]
    return Options(
        models=tuple(dict.fromkeys(parsed.model)),
        runtimes=tuple(dict.fromkeys([*parsed.runtime, *by_url])),
        properties=tuple(parsed.property),
        protocols=tuple(parsed.protocol),
        server=parsed.server or "",
        reference=Path(parsed.reference).absolute() if parsed.reference else None,
        gguf=Path(parsed.gguf) if parsed.gguf else None,
        base=parsed.base,
        source=parsed.source,
        effort=effort,
        seed=effort.pick(0, 0, random.randrange(1 << 31)) if parsed.seed is None else parsed.seed,
        known=tuple(map(Path, parsed.known)),
        no_known=parsed.no_known,
        real_weights=parsed.real_weights,
        device=parsed.device,
        dtype=parsed.dtype,
        timeout=parsed.timeout,
        out=read_out(parsed),
        strict=strict,
        shard=_shard(parsed.shard),
        baseline=Path(parsed.baseline).absolute() if parsed.baseline else None,
        fix=Path(parsed.fix).absolute() if parsed.fix else None,
        **where,
    )


def read_out(parsed: argparse.Namespace) -> Path:
    out = resolve_report_folder(parsed.out, [*parsed.model, parsed.base, parsed.source])
    if parsed.baseline:
        raise_if_output_overwrites_baseline(Path(parsed.baseline), out)
    return out


def _shard(given: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", given)
    if not (found and 1 <= int(found[1]) <= int(found[2])):
        raise UsageError(f"--shard takes I/N, with I from 1 to N as in 2/8, and not {given!r}.")
    return int(found[1]), int(found[2])


def read_places(parsed: argparse.Namespace) -> dict[str, Any]:
    """The fields of Options that `places` set."""
    pythons = {}
    for assignment in parsed.python:
        name, equals, path = assignment.partition("=")
        if not equals:
            raise UsageError(f"--python takes NAME=PATH, not {assignment!r}.")
        check_runtime_name(name)
        pythons[name] = _executable("--python", path)
    programs, checkouts, urls = {}, {}, {}
    for adapter in _adapters():
        if adapter.program and (given := _value(parsed, f"--{adapter.program}")):
            programs[adapter.name] = _executable(f"--{adapter.program}", given)
        if adapter.converter and (given := _value(parsed, adapter.checkout_option)):
            if not Path(given, adapter.converter).is_file():
                raise UsageError(
                    f"{given} is not a checkout of {adapter.name}: it has no {adapter.converter}."
                )
            checkouts[adapter.name] = Path(given).absolute()
        if adapter.url and (given := _value(parsed, adapter.url.option)):
            urls[adapter.name] = _address(adapter.url, given)
    return {"pythons": pythons, "programs": programs, "checkouts": checkouts, "urls": urls}


def _address(url: Url, given: str) -> str:
    """Validates a server's URL. It goes into reports and scripts, so it may have no credentials or query."""
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./%~+-]*)?", given):
        key = f" Put the API key in ${url.key_variable}." if url.key_variable else ""
        raise UsageError(f"{url.option} takes http(s)://HOST:PORT/PATH, with no password or query.{key}")
    return given


def check_runtime_name(name: str) -> None:
    if name not in installed_adapters():
        raise UsageError(f"There is no runtime {name!r}. Choose from: {', '.join(installed_adapters())}.")


def _executable(flag: str, name: str) -> Path:
    # Not resolved: a virtual environment's interpreter is a link that must be called as it is.
    path = Path(name).expanduser().absolute()
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise UsageError(f"{flag}: {name} is not an executable file.")
    return path
