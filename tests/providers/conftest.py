import pytest


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr("capgraph.providers.client.FIRST_DELAY", 0)
