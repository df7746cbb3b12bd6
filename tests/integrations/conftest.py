import pytest

from tests.support.frameworks import HOSTS, QUIET


@pytest.fixture(autouse=True)
def no_telemetry(home, monkeypatch):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=HOSTS, ids=lambda host: host.__name__)
def framework(request):
    return request.param
