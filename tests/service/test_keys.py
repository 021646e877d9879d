"""Keys as people type and save them."""

import pytest
from pydantic import ValidationError

from rnnserve.client import Client
from rnnserve.support.keys import Caller
from rnnserve.support.settings import Settings

KEYS = [(b"one", Caller("a", is_admin=True)), (b"t:wo", Caller("b", is_admin=False))]


@pytest.mark.parametrize(
    "text",
    [
        "a:admin:'one'\nb:inference:\"t:wo\"",
        '"a:admin:one","b:inference:t:wo"',
        '"a:admin:one,b:inference:t:wo"',
        "'a:admin:one\nb:inference:t:wo'\n",
        '"a:admin:one"\r\n"b:inference:t:wo"\r\n',
        '"a": "admin": "one",\n\tb : inference : t:wo ',
    ],
)
def test_quotes_and_spaces_are_no_part_of_a_key(text, tmp_path):
    file = tmp_path / "keys"
    file.write_text(text, "utf-8-sig")
    assert Settings(keys=text).all_keys() == KEYS
    assert Settings(keys_file=file).all_keys() == KEYS


@pytest.mark.parametrize("secret", ["it's", '"open', "'a'b'", "'mixed\"", '"'])
def test_quotes_that_enclose_nothing_stay(secret):
    for settings in Settings(admin_key=secret), Settings(keys=f"a:admin:{secret}"):
        assert [key for key, _ in settings.all_keys()] == [secret.encode()]


@pytest.mark.parametrize(
    "setting", [{"admin_key": '""'}, {"admin_key": "' '"}, {"keys": '""'}, {"keys": "a:admin:''"}]
)
def test_empty_quotes_stop_the_start(setting):
    with pytest.raises(ValidationError, match=r"blank|no key|must be NAME"):
        Settings(**setting)


def test_a_file_in_another_encoding_is_refused_by_that_cause(tmp_path):
    file = tmp_path / "keys"
    file.write_text("a:admin:one", "utf-16")
    with pytest.raises(ValidationError, match="save the keys file as UTF-8"):
        Settings(keys_file=file)


@pytest.mark.slow
def test_a_server_and_a_client_agree_on_a_quoted_variable(start_server, monkeypatch):
    server = start_server(admin_key='"hush"')
    assert server.api.http.get("/v1/cells", headers={"authorization": "Bearer hush"}).is_success
    monkeypatch.setenv("RNNSERVE_KEY", '"hush"')
    with Client(server.url) as client:
        assert client.cells() == []
