import pytest

from tests.support import acme


@pytest.fixture(scope="module")
def acme_installed(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield acme.install(monkeypatch, tmp_path_factory.mktemp("acme"))
