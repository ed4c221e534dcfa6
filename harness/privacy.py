"""Which keys and paths a run must keep out of its reports. reports/redaction.py removes them."""

import contextlib
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.harness.options import Options
from llm_conformance.reports.formats import is_folder, write_atomically
from llm_conformance.reports.redaction import public_name

PUBLIC_NAME = re.compile(r"\.\.\./(?P<digest>[0-9a-f]{8})/(?P<name>[^/]+)")


def keys_of(adapters: Iterable[Adapter]) -> dict[str, str]:
    """Each key that is set, under the environment variable that holds it."""
    variables = [adapter.url.key_variable for adapter in adapters if adapter.url]
    return {variable: key for variable in variables if (key := os.environ.get(variable, "").strip())}


def keys_in_use(options: Options) -> dict[str, str]:
    return keys_of(installed_adapters()[name].ADAPTER for name in options.urls)


def path_labels(options: Options) -> dict[str, str]:
    """What reports call the folders of this machine, and the paths that the user gave."""
    labels = {Path.cwd(): ".", Path(sys.prefix): "PREFIX", cache_folder().absolute(): "CACHE"}
    for name in filter(None, [*options.models, options.base, options.gguf]):
        if Path(name).is_absolute() or is_folder(name) or str(name).endswith(".gguf"):
            labels[Path(name).absolute()] = labels[Path(os.path.realpath(name))] = public_name(str(name))
    # A top-level folder such as /models may be a server's route too, and says nothing about the user.
    texts = {str(path): label for path, label in labels.items() if len(path.parts) > 2}
    return texts if Path.home() == Path("/") else texts | {str(Path.home()): "~"}


def remembered_name(name: str | Path) -> str:
    """The public name, which `local_name` can turn back on this machine until the cache is deleted."""
    public = public_name(str(name))
    if Path(name).is_absolute() and (found := PUBLIC_NAME.fullmatch(public)):
        with contextlib.suppress(OSError):  # a replay then needs --model
            write_atomically(cache_folder() / "paths" / found["digest"], os.fsencode(Path(name).parent))
    return public


def local_name(name: str) -> str:
    if found := PUBLIC_NAME.fullmatch(name):
        with contextlib.suppress(OSError):
            parent = (cache_folder() / "paths" / found["digest"]).read_bytes()
            return str(Path(os.fsdecode(parent), found["name"]))
    return name
