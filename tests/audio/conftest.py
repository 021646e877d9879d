from tests.client.conftest import _own_settings, client, name, run, server  # noqa: F401
