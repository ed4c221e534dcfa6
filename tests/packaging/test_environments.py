"""Installing releases, with the real uv, from a local index of tiny wheels."""

import http.server
import io
import json
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from support import command

from llm_conformance.adapters.errors import CannotJudge, Missing
from llm_conformance.adapters.protocol import Adapter
from llm_conformance.adapters.registry import installed_adapters
from llm_conformance.harness.environments import conda, find_runtime_environment, releases, store
from llm_conformance.harness.options import Options

TOY = Adapter("toy", "pip install toy", module="toy", requirements=("toy",))
# (name, version, day of upload, requirements)
WHEELS = [
    ("toy", "1.0.0", "2020-01-01", ["part", "torch>=1,<2"]),
    ("toy", "1.1.0", "2020-06-01", ["part>=99"]),
    ("toy", "1.2.0", "2020-09-01", ["torch>=99"]),
    ("toy", "2.0.0", "2021-01-01", ["part", "jinja2"]),
    ("toy", "2.1.0", "2021-02-01", []),
    ("toy", "3.0.0rc1", "2021-03-01", []),
    ("part", "1", "2019-01-01", []),
    ("part", "2", "2020-12-01", []),
    ("jinja2", "0.1", "2019-01-01", []),
    ("torch", "1.5", "2019-01-01", []),
    ("tiktoken", "0.0.1", "2019-01-01", []),
]
YANKED = "2.1.0"


def wheel(name, version, requirements):
    info, content = f"{name}-{version}.dist-info", io.BytesIO()
    requires = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    with zipfile.ZipFile(content, "w") as archive:
        archive.writestr(f"{name}.py", f"version = {version!r}")
        archive.writestr(
            f"{info}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return content.getvalue()


class Index(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requested_paths.append(self.path)
        files, body = [], None
        for name, version, day, requirements in WHEELS:
            file = f"{name}-{version}-py3-none-any.whl"
            if self.path == f"/{file}":
                body = wheel(name, version, requirements)
            elif self.path == f"/{name}/":
                metadata_fields = {
                    "upload-time": f"{day}T00:00:00Z",
                    "yanked": version == YANKED,
                    "hashes": {},
                }
                files.append({"filename": file, "url": f"/{file}", **metadata_fields})
        self.send_response(200 if body or files else 404)
        body = body or json.dumps({"meta": {"api-version": "1.1"}, "files": files}).encode()
        self.send_header("Content-Type", "application/vnd.pypi.simple.v1+json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def index(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Index) as server:
        server.requested_paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
        monkeypatch.setenv("LLM_CONFORMANCE_CACHE", str(tmp_path / "a cache é"))
        yield server
        server.shutdown()


def run_python(environment, code):
    done = subprocess.run([environment.python, "-c", code], capture_output=True, text=True, cwd="/")
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def with_torch():
    try:
        metadata.version("torch")
    except metadata.PackageNotFoundError:
        pytest.skip("torch is not installed")
    return replace(TOY, requirements=("toy", "torch"))


def test_a_release_gets_the_dependency_versions_of_its_date_and_never_downloads_torch(index):
    old, new = (find_runtime_environment(TOY, version, Options()) for version in ("1.0", "latest"))
    code = "import toy, part; print(toy.version, part.version)"
    assert (run_python(old, code), run_python(new, code)) == (["1.0.0", "1"], ["2.0.0", "2"])
    assert (old.version, new.version) == ("1.0.0", "2.0.0")
    assert "part==1" in (old.python.parents[1] / "requirements.txt").read_text()
    assert not [path for path in index.requested_paths if "torch" in path]


def test_torch_and_its_dependencies_are_shared_without_shadowing_the_release():
    environment = find_runtime_environment(with_torch(), "2.0.0", Options())
    code = "import importlib.util as u; print(*(bool(u.find_spec(n)) for n in ['torch', 'sympy', 'pytest']))"
    assert run_python(environment, code) == ["True", "True", "False"]
    assert run_python(environment, "import jinja2; print(jinja2.version)") == ["0.1"]


def test_a_release_that_needs_a_newer_torch_is_refused():
    with pytest.raises(store.NotInstallable, match="needs torch>=99"):
        find_runtime_environment(with_torch(), "1.2.0", Options())


def test_an_installed_release_needs_no_index(index, monkeypatch):
    first = find_runtime_environment(TOY, "1.0.0", Options())
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{index.server_port}/gone")
    assert find_runtime_environment(TOY, "1.0", Options()) == first
    with pytest.raises(CannotJudge, match="Cannot list the releases of toy"):
        find_runtime_environment(TOY, "2.0.0", Options())


@pytest.mark.parametrize("version", ["1.0.5", "soon", "../x"])
def test_an_unknown_version_lists_the_nearest_releases(version):
    with pytest.raises(
        CannotJudge, match=r"There is no toy .* nearest releases: .*1\.1\.0, 1\.2\.0, 2\.0\.0\.$"
    ):
        find_runtime_environment(TOY, version, Options())


def test_a_failed_install_leaves_no_folder():
    with pytest.raises(store.NotInstallable, match=r"toy 1\.1\.0 could not be installed.*part>=99"):
        find_runtime_environment(TOY, "1.1.0", Options())
    assert not [path for path in store.environments_folder().iterdir() if path.is_dir()]


def test_an_interrupted_install_does_not_count_as_complete():
    code = """
import os
from llm_conformance.harness.environments import store
install = lambda folder: (folder.mkdir(), (folder / "half").touch(), os._exit(9))
store.install_release_unless_present("toy", "1", "", install)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    assert (store.environments_folder() / "toy-1/half").exists() and store.list_installed_releases() == []
    entry = store.install_release_unless_present("toy", "1", "", Path.mkdir)
    assert store.list_installed_releases() == [entry] and not (entry.folder / "half").exists()


def test_concurrent_runs_install_a_release_once():
    calls = []

    def install(folder):
        calls.append(folder)
        folder.mkdir()
        subprocess.run(["sleep", "0.1"])

    with ThreadPoolExecutor() as pool:
        entries = set(
            pool.map(lambda _: store.install_release_unless_present("toy", "1", "", install), range(3))
        )
    assert len(calls) == len(entries) == 1


def test_only_a_release_from_the_install_command_is_used_by_default():
    entry = releases.ensure_installed(TOY, "1.0.0")
    assert find_runtime_environment(TOY, None, Options()).python == Path(sys.executable)
    entry.make_default()
    assert find_runtime_environment(TOY, None, Options()).version == "1.0.0"


def test_the_version_in_the_current_environment_is_not_installed_again(index):
    adapter = installed_adapters()["tiktoken"].ADAPTER
    assert find_runtime_environment(adapter, metadata.version("tiktoken"), Options()).python == Path(
        sys.executable
    )
    assert index.requested_paths == []


def test_install_and_list_with_a_user_supplied_interpreter():
    installed = command("install", "tiktoken==0.0.1")
    assert installed.returncode == 0, installed.stderr
    python = Path(installed.stdout.strip())
    listed = command("list", f"--python=tiktoken={python}").stdout
    assert "tiktoken==0.0.1" in listed and " MB " in listed and "0.0.1 (the tested release is" in listed
    assert "llama32" in listed and "cache.prefix" in listed

    adapter, current = installed_adapters()["tiktoken"].ADAPTER, metadata.version("tiktoken")
    options = Options(pythons={"tiktoken": python})
    assert find_runtime_environment(adapter, None, options).old
    assert (
        find_runtime_environment(adapter, current, options).python == python
    )  # the worker reports the mismatch
    with_both = replace(options, runtimes=("tiktoken", f"tiktoken=={current}"))
    assert find_runtime_environment(adapter, current, with_both).python == Path(sys.executable)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("tiktoken==9", "There is no tiktoken 9"),
        ("files", "has no releases"),
        ("tikt", "There is no runtime"),
    ],
)
def test_install_refuses_what_does_not_exist(spec, message):
    done = command("install", spec)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_every_runtime_has_a_tested_release():
    adapters = [module.ADAPTER for module in installed_adapters().values()]
    assert [item.name for item in adapters if not releases.tested_version(item)] == ["files", "url"]


BUILDS = [{"version": "7", "build": "cpu_0"}, {"version": "10", "build": "cpu_1"}]


@pytest.mark.parametrize(
    ("installer", "listing"), [("mamba", {"result": {"pkgs": BUILDS}}), ("conda", {"toy": BUILDS})]
)
def test_a_program_comes_from_conda_forge(installer, listing, tmp_path, monkeypatch):
    program = Adapter("toy", "install it", program="toy-server")
    monkeypatch.setenv("PATH", str(tmp_path))
    conda.available_versions.cache_clear()
    with pytest.raises(Missing, match="put micromamba, mamba or conda on PATH"):
        find_runtime_environment(program, "7", Options())

    (tmp_path / installer).write_text(f"""#!{sys.executable}
import os, sys
assert "--override-channels --channel conda-forge" in " ".join(sys.argv)
print({json.dumps(listing)!r}) if "search" in sys.argv else os.mkdir(sys.argv[sys.argv.index("--prefix") + 1])
""")
    (tmp_path / installer).chmod(0o755)
    assert (
        find_runtime_environment(program, "latest", Options()).program
        == store.environments_folder() / "toy-10/bin/toy-server"
    )
    with pytest.raises(Missing):
        find_runtime_environment(program, None, Options())
    releases.ensure_installed(program, "b7").make_default()
    assert find_runtime_environment(program, None, Options()).version == "7"
