"""An unreachable server is not a finding, and the API key appears in no file or terminal output."""

import http.server
import json
import threading

import pytest
from fakes.models import SPECIAL, write_model
from support import command, with_fake_runtime

KEY = "open-sesame"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        """Responds with the status given in the path, and echoes the API key in the reason phrase."""
        name = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.send_response(int(self.path[1:]), f"for {self.headers['Authorization']}")
        self.end_headers()
        self.wfile.write(str(SPECIAL.index(name)).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def run_check(folder, *flags):
    environ = with_fake_runtime(folder, "remote") | {"REMOTE_KEY": KEY}
    flags = ["--runtime=remote", "--property=special.ids", "--out=out", *flags]
    done = command("check", write_model(folder / "model"), *flags, cwd=folder, env=environ)
    files = [file for file in folder.glob("out/**/*") if file.is_file()]
    assert KEY not in done.stdout + done.stderr
    assert [file.name for file in files if KEY.encode() in file.read_bytes()] == []
    return done


def only_result(folder):
    [result] = json.loads((folder / "out/results.json").read_bytes())["results"]
    return result


@pytest.mark.parametrize(
    ("http_status", "status"), [(200, "pass"), (401, "error"), (429, "error"), (500, "fail")]
)
def test_only_a_fault_on_an_input_is_a_finding(tmp_path, server, http_status, status):
    run_check(tmp_path, f"--remote-url=http://127.0.0.1:{server.server_port}/{http_status}")
    assert only_result(tmp_path)["status"] == status
    assert all(finding["reproduced"] for finding in only_result(tmp_path)["findings"])


def test_a_refused_connection_is_an_error_with_the_address(tmp_path, server):
    server.shutdown()
    server.server_close()
    run_check(tmp_path, f"--remote-url={(url := f'http://127.0.0.1:{server.server_port}/200')}")
    assert (only_result(tmp_path)["status"], url in only_result(tmp_path)["reason"]) == ("error", True)


def test_the_url_is_required_and_must_not_contain_a_key(tmp_path):
    assert "pass its address with --remote-url" in run_check(tmp_path).stdout
    done = run_check(tmp_path, f"--remote-url=http://me:{KEY}@127.0.0.1/200")
    assert (done.returncode, "Put the API key in $REMOTE_KEY" in done.stderr) == (2, True)
