from tests.client.conftest import client, name, server  # noqa: F401
from tests.service.conftest import _own_settings, api, data_dir, start_app  # noqa: F401
