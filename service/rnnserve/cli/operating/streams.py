"""rnnserve streams and migrate"""

from rnnserve.cli.operating.common import ModelName, time_text
from rnnserve.cli.remote import Key, Url, connected
from rnnserve.cli.text import print_table


def streams(name: ModelName, url: Url = None, key: Key = None) -> None:
    """List a model's open streams. An admin's key sees those of all keys."""
    with connected(url, key) as client:
        found = client.list_streams(name)
    rows = [
        (each["id"], each["owner"], each["seq"], each["version"], time_text(each["expires_at"]))
        for each in found
    ]
    print_table([("ID", "OWNER", "SEQ", "VERSION", "EXPIRES"), *rows])
