from tests.client.conftest import _own_settings, client, name, run, server  # noqa: F401
from tests.service.conftest import data_dir, start_app, start_server  # noqa: F401
