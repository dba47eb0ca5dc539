import os

import pytest

from actors.models import client


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    """The developer's own keys and proxies stay out of the tests."""
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_API_KEY", "_CA_BUNDLE")) or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The seconds that the client would have slept between attempts."""
    asked = []

    async def sleep(seconds):
        asked.append(seconds)

    monkeypatch.setattr(client, "sleep", sleep)
    return asked
