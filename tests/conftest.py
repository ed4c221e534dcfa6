import pytest
import support
from folders.writer import Folder
from support import SHARED


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLM_CONFORMANCE_TEST_OUT", str(tmp_path_factory.mktemp("out")))
        if SHARED.is_dir():
            patch.setenv("LLM_CONFORMANCE_MODELS", str(SHARED / "models"))
        yield


@pytest.fixture(autouse=True)
def public_model_only_at_night(request, monkeypatch):
    """Moving a server's finding to the public model downloads it and starts a second server."""
    if not request.node.get_closest_marker("nightly"):
        monkeypatch.setattr("llm_conformance.harness.repro.server.public_server.public_model", lambda: None)


@pytest.fixture(scope="module")
def session():
    with support.session() as session:
        yield session


@pytest.fixture
def model(tmp_path):
    return Folder(tmp_path / "mon modèle")
