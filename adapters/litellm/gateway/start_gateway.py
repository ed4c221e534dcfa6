"""Usage: python start_gateway.py MODEL.gguf PORT [LLAMA_SERVER]

Starts llama-server on a free port, and the LiteLLM proxy in front of it.
"""

import atexit
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

from litellm.proxy.proxy_cli import run_server

model, port, program = [*sys.argv[1:], "llama-server"][:3]
with socket.create_server(("127.0.0.1", 0)) as free:
    backend_port = str(free.getsockname()[1])
flags = ["--jinja", "--offline", "--threads", "1", "--host", "127.0.0.1", "--port", backend_port]
backend = subprocess.Popen([program, "--model", model, *flags])
atexit.register(backend.terminate)
signal.signal(signal.SIGTERM, lambda *_: sys.exit())

# The provider for any server that speaks only chat completions. JSON is valid YAML.
target: dict[str, object] = {
    "model": "llamafile/scripted",
    "api_base": f"http://127.0.0.1:{backend_port}/v1",
    "api_key": "none",
}
# Retries are off below, so LiteLLM must not reuse a connection that llama-server may just have closed.
target["extra_headers"] = {"Connection": "close"}
config = {
    "model_list": [{"model_name": "scripted", "litellm_params": target}],
    # Like the other servers under test, it lives only as long as the run, on 127.0.0.1, and holds no secret.
    "general_settings": {"dangerously_permit_weak_or_unset_master_key": True},
    "litellm_settings": {"telemetry": False},
    "router_settings": {
        "num_retries": 0,
        "disable_cooldowns": True,
    },  # an error must not affect the next request
}
Path("config.yaml").write_text(json.dumps(config))
run_server(["--config", "config.yaml", "--host", "127.0.0.1", "--port", port])
