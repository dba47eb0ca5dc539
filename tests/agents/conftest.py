from tests.models.conftest import anyio_backend, clean_environment, waits

__all__ = ["anyio_backend", "clean_environment", "waits"]
