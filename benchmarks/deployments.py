"""Checks healthy and wrong deployments of real models, and counts false alarms and catches.

    python benchmarks/deployments.py [--seeds N...] [--only PATTERN] [--llama-server PATH] [--ollama PATH]

A healthy deployment gets a whole run for each seed. A wrong one is caught if the property that should notice
it has a new fault of the expected kind. The server uses one core. A llama-server that was built for this
CPU is several times as fast as the packaged one.
"""

import argparse
import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import gguf
import numpy as np
import real_servers

from llm_conformance.fixtures import hub
from llm_conformance.fixtures.assets import cache_folder
from llm_conformance.fixtures.conversions.public_model import HUB_ID, public_gguf, public_model
from llm_conformance.harness.options import Effort, Options
from llm_conformance.harness.run.plan import plan_cells
from llm_conformance.harness.run.session import Session
from llm_conformance.reports.results import Result

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))
from fakes.openai_server import serve_locally
from fakes.proxies import proxy

LLAMA_SERVER = Path(sys.executable).with_name("llama-server").resolve()
FOLDER = cache_folder() / "benchmark-deployments"


@dataclass(frozen=True)
class Deployment:
    flags: str = ""
    precision: str = "F16"
    damage: Callable[[dict[str, Any]], None] | None = None  # changes the GGUF's tensors in place
    fault: Any = None  # of a proxy, as in tests/fakes/proxies.py
    property: str = ""
    kind: str = ""
    server: str = "llama.cpp"
    model: str = HUB_ID


def zero_a_layer(tensors: dict[str, Any]) -> None:
    tensors["blk.12.ffn_down.weight"][:] = 0


def unpermute_attention(tensors: dict[str, Any]) -> None:
    for name, weight in tensors.items():
        if re.search("attn_[qk]", name):
            weight[:] = weight.reshape(-1, 32, 2, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape).copy()


def add_noise(tensors: dict[str, Any]) -> None:
    for name, weight in tensors.items():
        if "ffn_up" in name:
            weight += np.random.default_rng(0).normal(0, 0.02, weight.shape).astype(weight.dtype)


def changing_request(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Any:
    return lambda body, forward: forward(change(body))


def changing_text(change: Callable[[str], str]) -> Any:
    def apply(body: dict[str, Any]) -> dict[str, Any]:
        messages = [each | {"content": change(each["content"])} for each in body.get("messages", [])]
        return body | {"messages": messages} if messages else body

    return changing_request(apply)


def without(field: str) -> Any:
    return changing_request(lambda body: {name: value for name, value in body.items() if name != field})


def caching_by_prefix() -> Any:
    cached: dict[str, Any] = {}
    return lambda body, forward: forward(
        body | {"messages": cached.setdefault(json.dumps(body["messages"])[:150], body["messages"])}
        if "messages" in body
        else body
    )


def dropping_a_chunk(body: dict[str, Any], forward: Any) -> Any:
    status, content_type, content = forward(body)
    events = content.split(b"\n\n")
    return status, content_type, b"\n\n".join(events[:3] + events[4:])


NO_SYSTEM = changing_request(
    lambda body: (
        body | {"messages": [each for each in body["messages"] if each["role"] != "system"]}
        if "messages" in body
        else body
    )
)
PROMPT, REFERENCE, CONSISTENCY = "serve.prompt", "serve.reference", "serve.consistency"
GROWS = "grows with the position"
DEPLOYMENTS = {
    "F16": Deployment(),
    "Q8_0": Deployment(precision="Q8_0"),
    "Q4_K_M": Deployment(precision="Q4_K_M"),
    "8-bit cache": Deployment("--cache-type-k q8_0"),
    "Ollama": Deployment(server="ollama"),
    "mlx-lm": Deployment(server="mlx-lm"),
    "transformers": Deployment(server="transformers"),
    "GPT-2 in mlx-lm": Deployment(server="mlx-lm", model="openai-community/gpt2"),
    "RoPE base": Deployment("--rope-freq-base 10000", property=REFERENCE, kind=GROWS),
    "RoPE base in Q4_K_M": Deployment("--rope-freq-base 10000", "Q4_K_M", property=REFERENCE, kind=GROWS),
    "RoPE base too high": Deployment("--rope-freq-base 1000000", property=REFERENCE, kind=GROWS),
    "RoPE scaled": Deployment("--rope-freq-scale 0.5", property=REFERENCE, kind=GROWS),
    "zeroed layer": Deployment(damage=zero_a_layer, property=REFERENCE, kind="too noisy"),
    "noisy weights": Deployment(damage=add_noise, property=REFERENCE, kind="too noisy"),
    "unpermuted attention": Deployment(damage=unpermute_attention, property=REFERENCE, kind="another model"),
    "norm epsilon": Deployment(
        "--override-kv llama.attention.layer_norm_rms_epsilon=float:0.01",
        property=REFERENCE,
        kind="too noisy",
    ),
    "changed words": Deployment(
        fault=changing_text(lambda text: text.replace(" took ", " sold ")),
        property=REFERENCE,
        kind="only in chats",
    ),
    "template": Deployment("--chat-template chatml", property=PROMPT, kind="another template"),
    "extra BOS": Deployment(
        "--override-kv tokenizer.ggml.add_bos_token=bool:true", property=PROMPT, kind="extra BOS"
    ),
    "dropped system message": Deployment(fault=NO_SYSTEM, property=PROMPT, kind="dropped system message"),
    "repeat penalty": Deployment(
        "--repeat-penalty 1.3", property=CONSISTENCY, kind="forced repetition penalty"
    ),
    "presence penalty": Deployment(
        "--presence-penalty 1.5", property=CONSISTENCY, kind="forced repetition penalty"
    ),
    "ignored EOS": Deployment("--ignore-eos", property=CONSISTENCY, kind="suppressed stop token"),
    "forced temperature": Deployment(
        fault=without("temperature"), property=CONSISTENCY, kind="forced sampler"
    ),
    "cache by prefix": Deployment(fault=caching_by_prefix(), property=CONSISTENCY, kind="differs"),
    "truncation": Deployment(
        fault=changing_text(lambda text: text[-3000:]), property="serve.context", kind="truncation"
    ),
    "ignored stop": Deployment(fault=without("stop"), property="serve.stop", kind="adds text"),
    "no streamed usage": Deployment(fault=without("stream_options"), property="serve.usage", kind="differs"),
    "lost chunk": Deployment(fault=dropping_a_chunk, property="serve.text", kind="drops text"),
    "ignored schema": Deployment(
        fault=without("response_format"), property="serve.schema", kind="ignores JSON syntax"
    ),
}


def gguf_of(deployment: Deployment, scratch: Path) -> Path:
    original = public_gguf(public_model()).path
    if deployment.damage:
        reader = gguf.GGUFReader(path := Path(shutil.copy(original, scratch)), "r+")
        deployment.damage({tensor.name: tensor.data for tensor in reader.tensors})
        reader.data.flush()
        return path
    if deployment.precision == "F16":
        return original
    if not (path := FOLDER / f"{deployment.precision}.gguf").exists():
        command = [LLAMA_SERVER.with_name("llama-quantize"), original, path, deployment.precision]
        subprocess.run(command, check=True, capture_output=True)
    return path


def reference_for(model: str, seed: int) -> Path:
    if not (path := FOLDER / f"{Path(model).name}-{seed}.json").exists():
        command = [Path(sys.executable).with_name("llm-conformance"), "record", model, f"--seed={seed}"]
        subprocess.run([*command, f"--out={path}"], check=True, capture_output=True)
    return path


def server_of(deployment: Deployment, scratch: Path, programs: argparse.Namespace) -> real_servers.Server:
    if deployment.server == "llama.cpp":
        return real_servers.llama_server(
            programs.llama_server, gguf_of(deployment, scratch), deployment.flags
        )
    folder = hub.download(deployment.model, weights=True).path
    if deployment.server == "ollama":
        return real_servers.ollama_server(programs.ollama, gguf_of(deployment, scratch), folder)
    return real_servers.python_server(deployment.server, folder, scratch)


@contextlib.contextmanager
def serving(deployment: Deployment, scratch: Path, programs: argparse.Namespace) -> Iterator[str]:
    with server_of(deployment, scratch, programs) as server:
        if not deployment.fault:
            yield server["url"]
            return
        with serve_locally(proxy(server["url"], deployment.fault)) as url:
            yield url


def judge(model: str, url: str, properties: list[str], seed: int, out: Path) -> list[Result]:
    options = Options(
        (model,),
        ("url",),
        tuple(properties),
        urls={"url": url},
        reference=reference_for(model, seed),
        seed=seed,
        effort=Effort.QUICK,
        out=out,
    )
    with mock.patch("llm_conformance.harness.run.session.write_bundle"), Session(options) as session:
        return [session.judge(cell) for cell in plan_cells(options)]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--only", default="")
    parser.add_argument(
        "--property", action="append", default=[], help="for healthy deployments; default: all"
    )
    parser.add_argument("--llama-server", type=Path, default=LLAMA_SERVER)
    parser.add_argument("--ollama", type=Path, default=Path("ollama"))
    arguments, tally = parser.parse_args(), Counter[str]()
    FOLDER.mkdir(parents=True, exist_ok=True)
    for name, deployment in DEPLOYMENTS.items():
        if not re.search(arguments.only, name):
            continue
        with tempfile.TemporaryDirectory() as scratch, serving(deployment, Path(scratch), arguments) as url:
            for seed in arguments.seeds[:1] if deployment.property else arguments.seeds:
                properties = [deployment.property] if deployment.property else arguments.property
                results = judge(deployment.model, url, properties, seed, Path(scratch, "out"))
                faults = [f for result in results for f in result.findings if f.status == "fail"]
                kinds = [fault.kind for fault in faults]
                errors = [result.reason for result in results if result.status == "error"]
                if deployment.property:
                    outcome = "caught" if deployment.kind in kinds else "other cause" if kinds else "missed"
                else:
                    outcome = "false alarm" if kinds or errors else "passed"
                tally[outcome] += 1
                seconds = sum(result.seconds for result in results)
                usage = dict(sum((Counter(result.usage) for result in results), Counter()))
                print(
                    f"{outcome:12}{name}, seed {seed}: {seconds:.0f} s {usage} {kinds} {errors}", flush=True
                )
                slowest = sorted(results, key=lambda result: -result.seconds)[:4]
                print(f"{'':14}" + ", ".join(f"{each.property} {each.seconds:.0f} s" for each in slowest))
                measured = [line for result in results for line in result.measurements]
                for line in measured + [f"{f.claim} {f.ways}: {f.summary}" for f in faults]:
                    print(f"{'':14}{line}", flush=True)
    print(dict(tally))


if __name__ == "__main__":
    main()
