"""Lists the API keys and local paths that reports must not contain. reports/redaction.py removes them."""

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
from llm_conformance.reports.redaction import anonymized_path_name

ANONYMIZED_PATH_PATTERN = re.compile(r"\.\.\./(?P<digest>[0-9a-f]{8})/(?P<name>[^/]+)")


def api_keys_of(adapters: Iterable[Adapter]) -> dict[str, str]:
    """Maps the environment variable of each API key that is set to its value."""
    variables = [adapter.url.key_variable for adapter in adapters if adapter.url]
    return {variable: key for variable in variables if (key := os.environ.get(variable, "").strip())}


def api_keys_in_use(options: Options) -> dict[str, str]:
    return api_keys_of(installed_adapters()[name].ADAPTER for name in options.urls)


def local_path_replacements(options: Options) -> dict[str, str]:
    """Maps local folders, and the paths that the user passed, to the labels that replace them in reports."""
    labels = {Path.cwd(): ".", Path(sys.prefix): "PREFIX", cache_folder().absolute(): "CACHE"}
    for name in filter(None, [*options.models, options.base, options.source, options.gguf]):
        if Path(name).is_absolute() or is_folder(name) or str(name).endswith(".gguf"):
            labels[Path(name).absolute()] = labels[Path(os.path.realpath(name))] = anonymized_path_name(
                str(name)
            )
    # A top-level folder such as /models may also be a server's route, and reveals nothing about the user.
    texts = {str(path): label for path, label in labels.items() if len(path.parts) > 2}
    return texts if Path.home() == Path("/") else texts | {str(Path.home()): "~"}


def anonymize_path(name: str | Path) -> str:
    """Returns the path's public name, and saves in the cache folder what `restore_anonymized_path` needs."""
    public = anonymized_path_name(str(name))
    if Path(name).is_absolute() and (match := ANONYMIZED_PATH_PATTERN.fullmatch(public)):
        with contextlib.suppress(OSError):  # a replay then needs --model
            write_atomically(cache_folder() / "paths" / match["digest"], os.fsencode(Path(name).parent))
    return public


def restore_anonymized_path(name: str) -> str:
    """The original of a path that was anonymized on this machine. Any other name is returned unchanged."""
    if match := ANONYMIZED_PATH_PATTERN.fullmatch(name):
        with contextlib.suppress(OSError):
            parent = (cache_folder() / "paths" / match["digest"]).read_bytes()
            return str(Path(os.fsdecode(parent), match["name"]))
    return name
