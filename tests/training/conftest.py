import pytest

from tests.cli.conftest import episodes, scratch  # noqa: F401


@pytest.fixture
def anyio_backend():
    return "asyncio"
