"""The jobs of one night. Run as a script, it prints them as the matrix of the GitHub workflow."""

import json
import sys
from dataclasses import dataclass
from datetime import date

from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.fixtures.profiles import PROFILES
from llm_conformance.harness.environments import pypi, releases
from llm_conformance.harness.workers.gaps import read_declared_gaps

LINUX, MACOS = "ubuntu-latest", "macos-latest"  # the latter is Apple silicon
NIGHTS_PER_CYCLE = 35  # after which every deep search has run once
NIGHTS_PER_QUICK_CYCLE = 7  # after which every architecture has been judged at quick effort
LIBRARIES = ("files", "tokenizers", "tiktoken", "llama-models", "torchtune")
LINUX_LIBRARIES = ("exllamav2", "exllamav3")
# A job fails if one of its runtimes has nothing to judge, so these pairs get no deep search.
UNSUPPORTED_PROFILES = {
    "tiktoken": ("phi3", "smollm2"),
    "llama-models": ("phi3", "smollm2", "agent"),
    "exllamav2": ("llama32_vision",),
}
ENGINES = ("transformers", "mlx-lm", "llama.cpp")
LINUX_SERVERS = ("ollama", "vllm", "litellm")
PORT_PROPERTIES = ("agreement.logits",)  # quick effort does not vary the settings
GGUF_ARCHITECTURES = ("tiny:llama", "tiny:phi3", "tiny:gemma2", "tiny:gemma3_text")  # whose GGUF we write


@dataclass(frozen=True)
class Job:
    name: str
    models: tuple[str, ...]
    runtimes: tuple[str, ...]  # each NAME or NAME==VERSION
    effort: str = "default"
    needs_llama_cpp_checkout: bool = False
    properties: tuple[str, ...] = ()  # none means all


def linux_jobs(night: date) -> list[Job]:
    profile = list(PROFILES)[night.toordinal() % len(PROFILES)]
    rotating = tuple(dict.fromkeys((profile, "agent")))
    converted = _architectures_to_convert(night, NIGHTS_PER_QUICK_CYCLE)
    return [
        Job("libraries", tuple(PROFILES), _tested(*LIBRARIES, *LINUX_LIBRARIES)),
        *(Job(name, tuple(PROFILES), _tested(name)) for name in ENGINES),
        *(Job(name, rotating, _tested(name)) for name in LINUX_SERVERS),
        *(Job(f"{spec.partition('==')[0]}-latest", rotating, (spec,)) for spec in _newer_releases()),
        _architectures_job(night, "transformers"),
        _architectures_job(night, "mlx-lm"),
        Job("architectures-torchtune", ("tiny:all",), _tested("torchtune"), "quick"),
        Job("architectures-llama.cpp", GGUF_ARCHITECTURES, _tested("llama.cpp")),
        Job("ports-mlx-lm", ("tiny:all",), _tested("mlx-lm"), properties=PORT_PROPERTIES),
        _upstream_job("llama.cpp-upstream", rotating),
        _upstream_job("architectures-upstream", converted, "quick"),
        _upstream_job("ports-upstream", converted, properties=PORT_PROPERTIES),
        *_deep_jobs(night, profile),
    ]


def macos_jobs(night: date) -> list[Job]:
    """Only there does mlx-lm run on Metal."""
    return [
        Job("libraries", tuple(PROFILES), _tested(*LIBRARIES)),
        *(Job(name, tuple(PROFILES), _tested(name)) for name in ENGINES),
        _architectures_job(night, "mlx-lm"),
    ]


def _architectures_job(night: date, runtime: str) -> Job:
    models = _architectures_for(night, runtime, NIGHTS_PER_QUICK_CYCLE)
    return Job(f"architectures-{runtime}", models, _tested(runtime), "quick")


def _upstream_job(
    name: str, models: tuple[str, ...], effort: str = "default", properties: tuple[str, ...] = ()
) -> Job:
    return Job(name, models, ("llama.cpp",), effort, needs_llama_cpp_checkout=True, properties=properties)


def _deep_jobs(night: date, profile: str) -> list[Job]:
    """One profile on one group of runtimes at nightly effort, and a few architectures at default effort."""
    groups = [(*LIBRARIES, *LINUX_LIBRARIES), *((name,) for name in (*ENGINES, *LINUX_SERVERS))]
    group = groups[night.toordinal() % len(groups)]
    runtimes = [name for name in group if profile not in UNSUPPORTED_PROFILES.get(name, ())]
    jobs = [Job("deep-profile", (profile,), _tested(*runtimes), "nightly")]
    for name in ("transformers", "mlx-lm"):
        jobs.append(Job(f"deep-{name}", _architectures_for(night, name, NIGHTS_PER_CYCLE), _tested(name)))
    return [*jobs, _upstream_job("deep-upstream", _architectures_to_convert(night, NIGHTS_PER_CYCLE))]


def _architectures_to_convert(night: date, cycle: int) -> tuple[str, ...]:
    """Llama is always included, since the converter may know none of the night's share of transformers."""
    return tuple(dict.fromkeys(("tiny:llama", *_architectures_for(night, "transformers", cycle))))


def _architectures_for(night: date, runtime: str, cycle: int) -> tuple[str, ...]:
    """The night's share of the runtime's architectures, so that `cycle` nights have them all."""
    architectures = read_declared_gaps(installed_adapters()[runtime].ADAPTER.gaps).architectures
    return tuple(f"tiny:{each}" for each in architectures[night.toordinal() % cycle :: cycle])


def _tested(*names: str) -> tuple[str, ...]:
    return tuple(name if name == "files" else f"{name}=={releases.TESTED}" for name in names)


def _newer_releases() -> list[str]:
    adapters = [module.ADAPTER for module in installed_adapters().values()]
    return [
        f"{adapter.name}=={newest}"
        for adapter in filter(releases.has_installable_releases, adapters)
        if (newest := _newest_release_after_tested(adapter))
    ]


def _newest_release_after_tested(adapter: Adapter) -> str | None:
    """Like pip, this goes back past releases whose dependencies are not on the index."""
    for version in reversed(releases.published_versions(adapter)):
        if version == releases.tested_version(adapter) or releases.is_older_than_tested(adapter, version):
            break
        if adapter.program or pypi.has_solution(adapter, version):
            return version
        print(
            f"{adapter.name} {version} is not tested: its dependencies cannot be resolved.", file=sys.stderr
        )
    return None


def workflow_matrix(night: date) -> list[dict[str, str | bool]]:
    return [
        {"os": system, "job": job.name, "upstream": job.needs_llama_cpp_checkout}
        for system, jobs in ((LINUX, linux_jobs(night)), (MACOS, macos_jobs(night)))
        for job in jobs
    ]


if __name__ == "__main__":
    print(json.dumps(workflow_matrix(date.fromisoformat(sys.argv[1]))))
