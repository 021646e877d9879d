import json
import time

import numpy as np
import pytest
from websockets.exceptions import InvalidStatus

from tests import factories
from tests.service.api import ENCODINGS, JSON, assert_same_bits, ok, pack, refused, unpack
from tests.service.test_inference import AUGRU, LSTM, TAGGER

X = factories.inputs(LSTM, steps=8, batch=4)["x"]
DEEP = LSTM.replace(num_layers=2, projection_size=3, activation_format="ntc", max_batch=1)


def sweep(api, seconds_later=0):
    store = api.http.app_state["service"].store
    api.http.portal.call(store.expire, time.time() + seconds_later)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("descriptor", [LSTM, DEEP, AUGRU, TAGGER])
def test_chunks_equal_one_forward(api, descriptor, encoding):
    cell, inputs = api.serve("a", descriptor), factories.inputs(descriptor, steps=40, batch=1)
    whole = cell.forward_time_major(**inputs)
    states = {name: inputs.pop(name)[:, 0] for name in ("h0", "c0") if name in inputs}
    assert api.open("a", "s", encoding, **states).status_code == 201
    outputs = []
    for seq, (start, end) in enumerate([(0, 1), (1, 1), (1, 4), (4, 40)], 1):
        chunk = {name: array[start:end, 0] for name, array in inputs.items()}
        reply = ok(api.step("a", "s", seq=seq, encoding=encoding, **chunk))
        assert reply["seq"] == seq
        outputs += list(reply["out" if descriptor.output_layers else "y"])
    assert_same_bits(outputs, whole.out[:, 0])
    stream = ok(api.get("a/streams/s"))
    assert (stream["seq"], stream["version"]) == (4, cell.version)
    assert_same_bits(stream["h_n"], whole.h_n[:, 0])
    if whole.c_n is not None:
        assert_same_bits(stream["c_n"], whole.c_n[:, 0])


def test_seq_makes_retries_safe_also_across_a_restart(start_app):
    api = start_app()
    y = api.serve("a").forward(X).y[:, 0]
    ok(api.open("a", "s"))
    assert refused(api.step("a", "s", X[:0, 0], 0), 409, "seq_conflict")["seq"] == 0
    ok(api.step("a", "s", X[:2, 0], 1))
    first = api.step("a", "s", X[2:5, 0], 2)
    before = api.get("a/streams/s").content

    api = start_app()
    assert api.step("a", "s", X[2:5, 0], 2).content == first.content
    assert_same_bits(ok(api.step("a", "s", X[2:5, 0], 2, JSON))["y"], y[2:5])
    refused(api.step("a", "s", X[2:5, 1], 2), 409, "seq_conflict", "another input")
    for seq in 1, 4, -1:
        assert refused(api.step("a", "s", X[:2, 0], seq), 409, "seq_conflict")["seq"] == 2
    refused(api.send("POST", "a/streams/s/step", {"x": X[:1, 0]}), 422, "invalid_request", "seq")
    assert api.get("a/streams/s").content == before

    reply = ok(api.step("a", "s", X[5:, 0], "any"))
    assert reply["seq"] == 3
    assert_same_bits(reply["y"], y[5:])


@pytest.mark.parametrize("epoch", [7, 2**64 - 1, "e" * 64])
def test_a_reopened_id_never_takes_its_predecessors_steps(api, epoch):
    api.serve("a")
    assert ok(api.open("a", "s", epoch=epoch))["epoch"] == epoch
    ok(api.step("a", "s", X[:1, 0], 1, epoch=epoch))
    repeat = api.open("a", "s", epoch=epoch)
    assert (repeat.status_code, ok(repeat)["seq"]) == (200, 1)
    refused(api.open("a", "s"), 409, "stream_exists")

    assert api.delete("a/streams/s", epoch=epoch).status_code == 204
    refused(api.step("a", "s", X[:1, 0], 2), 404, "stream_not_found")
    new = ok(api.open("a", "s"))["epoch"]
    assert (
        refused(api.step("a", "s", X[:1, 0], 1, epoch=epoch), 409, "epoch_conflict")["epoch"] == new
    )
    refused(api.delete("a/streams/s", epoch=epoch), 409, "epoch_conflict")
    assert ok(api.get("a/streams/s"))["seq"] == 0


def test_live_streams_and_their_forks_keep_their_weights(api, data_dir):
    old = api.serve("a")
    ok(api.open("a", "parent"))
    ok(api.step("a", "parent", X[:3, 0], 1))
    new = api.serve("a", seed=1)
    assert ok(api.open("a", "fork", fork_of="parent"))["seq"] == 0
    ok(api.open("a", "pinned", version=old.version))
    ok(api.open("a", "fresh"))
    refused(api.open("a", "x", fork_of="parent", version=new.version), 409, "version_conflict")
    api.delete("a/streams/parent")
    sweep(api)

    y = ok(api.step_many("a", ["fork", "pinned", "fresh"], X[3:, [0, 0, 0]], [1, 1, 1]))["y"]
    assert_same_bits(y[:, 0], old.forward(X).y[3:, 0])
    assert_same_bits(y[:, 1], old.forward(X[3:]).y[:, 0])
    assert_same_bits(y[:, 2], new.forward(X[3:]).y[:, 0])

    api.delete("a/streams/fork"), api.delete("a/streams/pinned")
    sweep(api)
    for seed in range(2, 6):  # so that it is no longer among the last five
        api.serve("a", seed=seed)
    assert old.version not in ok(api.get("a"))["versions"]
    assert len(list(data_dir.glob("cells/*/*.safetensors"))) == 5
    refused(api.open("a", "x", version=old.version), 409, "version_conflict")


def test_streams_of_a_replaced_descriptor_go_on_but_cannot_share_a_reply(api):
    old = api.serve("a")
    ok(api.open("a", "old"))
    api.serve("a", LSTM.replace(hidden_size=2))
    ok(api.open("a", "new"))
    reply = ok(api.step_many("a", ["old", "new"], X[:, :2], [1, 1]))
    assert_same_bits(reply["y"][:, 0], old.forward(X).y[:, 0])
    assert (reply["seq"], reply["errors"]["1"]["code"]) == ([1, None], "version_conflict")
    assert ok(api.step("a", "new", X[:, 1], 1))["y"].shape == (8, 2)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_many_streams_succeed_or_fail_one_by_one(api, encoding):
    y = api.serve("a").forward(X, lengths=[8, 8, 3, 8]).y
    for id in "pqr":
        ok(api.open("a", id))
    for _ in range(2):  # the second time as a retry
        reply = ok(
            api.step_many("a", list("pqrs"), X, [1, 5, 1, 1], encoding, lengths=[8, 8, 3, 8])
        )
        assert reply["seq"] == [1, None, 1, None]
        codes = {index: problem["code"] for index, problem in reply["errors"].items()}
        assert codes == {"1": "seq_conflict", "3": "stream_not_found"}
        assert_same_bits(reply["y"], y * np.float32([1, 0, 1, 0])[:, None])
    assert [s["seq"] for s in ok(api.get("a/streams"))["streams"]] == [1, 0, 1]
    assert_same_bits(ok(api.step("a", "r", X[:3, 2], 1))["y"], y[:3, 2])
    assert ok(api.step_many("a", ["s"], X[:, :1], "any", encoding))["seq"] == [None]
    assert ok(api.step_many("a", ["p", "q"], X[:0, :2], "any", encoding))["seq"] == [2, 1]


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"streams": ["p", "p"]}, "invalid_request", "distinct"),
        ({"seq": [1]}, "invalid_request", "1 entries for 2 streams"),
        ({"x": X[:, :3]}, "invalid_tensor", "2 streams"),
        ({"x": X[:, :2, :4]}, "invalid_tensor", "5 numbers a step, got 4"),
        ({"x": X[:, :2, 0]}, "invalid_tensor", "(T, S, C)"),
        ({"lengths": [1, 9]}, "invalid_tensor", "from 0 to 8"),
        ({"attention": X[:, :2, 0]}, "invalid_tensor", "takes no attention"),
    ],
)
def test_a_malformed_request_moves_no_stream(api, change, code, cause):
    api.serve("a")
    ok(api.open("a", "p")), ok(api.open("a", "q"))
    message = {"streams": ["p", "q"], "x": X[:, :2], "seq": [1, 1]} | change
    refused(api.step_many("a", **message), 422, code, cause)
    assert [s["seq"] for s in ok(api.get("a/streams"))["streams"]] == [0, 0]


def test_bad_values_fail_their_own_stream_only(api):
    ok(api.create("a", factories.descriptor("rnn", 1, 1, activation="relu")))
    ok(api.send("PUT", "a/weights", {"w": [[1]], "r": [[2]], "b": [0]}, JSON))
    for id in "pqrst":
        ok(api.open("a", id))
    x = np.float32([[1, np.nan, 3e38, 1, 1e5], [1, 1, 1, np.nan, 1]])[..., None]
    lengths = [2, 2, 2, 1, 2]
    reply = ok(api.step_many("a", list("pqrst"), x, "any", lengths=lengths, output_dtype="float16"))
    assert reply["seq"] == [1, None, None, 1, None]
    codes = [problem["code"] for problem in reply["errors"].values()]
    assert codes == ["invalid_tensor", "result_not_finite", "result_not_finite"]
    assert reply["y"].dtype == np.float16
    assert reply["y"][..., 0].tolist() == [[1, 0, 0, 1, 0], [3, 0, 0, 0, 0]]
    assert [ok(api.get(f"a/streams/{id}"))["h_n"].item() for id in "pqrst"] == [3, 0, 0, 1, 0]

    api.serve("ids", TAGGER)
    ok(api.open("ids", "p")), ok(api.open("ids", "q"))
    reply = ok(api.step_many("ids", ["p", "q"], [[9, 8]], [1, 1]))
    assert (reply["seq"], reply["errors"]["0"]["detail"]) == (
        [None, 1],
        "x must hold ids from 0 to 8",
    )


def test_opens_that_are_refused(api):
    averaging = LSTM.replace(output_layers=[{"type": "mean"}])
    for descriptor, cause in (LSTM.replace(direction="reverse"), "reverse"), (averaging, "pools"):
        api.serve("a", descriptor)
        refused(api.open("a", "s"), 422, "unsupported", cause)
    api.serve("a", AUGRU)
    zeros = np.zeros((1, 7), np.float32)
    refused(api.open("a", "s", h0=zeros[0]), 422, "invalid_tensor", "shape (1, 7)")
    refused(api.open("a", "s", h0=zeros + np.nan), 422, "invalid_tensor", "NaN")
    refused(api.open("a", "s", c0=zeros), 422, "invalid_tensor", "no c0")
    refused(api.open("a", "s", h0=zeros, fork_of="t"), 422, "invalid_request", "not both")
    refused(api.open("a", "s", fork_of="t"), 404, "stream_not_found", "'t'")
    refused(api.open("b", "s"), 404, "cell_not_found")
    ok(api.http.put("/v1/cells/a/streams/s"))
    refused(api.step("a", "s", X[:, 0], 1), 422, "invalid_tensor", "needs attention")


def test_expiry_is_reported_and_only_steps_put_it_off(api):
    api.serve("a")
    opened = ok(api.open("a", "busy", ttl=100))
    assert ok(api.get("a/streams/busy"))["expires_at"] == opened["expires_at"]
    ok(api.step("a", "busy", X[:1, 0], 1))
    assert ok(api.get("a/streams/busy"))["expires_at"] > opened["expires_at"]

    ok(api.open("a", "idle", ttl=0.001))
    time.sleep(0.002)
    for _ in "before", "after":
        refused(api.step("a", "idle", X[:1, 0], 1), 410, "stream_expired")
        refused(api.get("a/streams/idle"), 410, "stream_expired")
        assert [s["id"] for s in ok(api.get("a/streams"))["streams"]] == ["busy"]
        sweep(api)
    assert ok(api.open("a", "idle"))["ttl"] == 86_400


def test_lists_come_in_pages(api):
    api.serve("a"), api.serve("a.b")
    for cell, id in [("a.b", "z"), *(("a", id) for id in "dcbae")]:
        ok(api.open(cell, id))
    pages, after = [], ""
    while after is not None:
        page = ok(api.get("a/streams", limit=2, after=after))
        pages.append("".join(stream["id"] for stream in page["streams"]))
        after = page["next"]
    assert pages == ["ab", "cd", "e"]


def test_deleting_a_cell_ends_its_streams_for_good(api):
    api.serve("a")
    ok(api.open("a", "s"))
    api.delete("a")
    refused(api.step("a", "s", X[:1, 0], 1), 404, "cell_not_found")
    refused(api.step_many("a", ["s"], X[:1, :1], [1]), 404, "cell_not_found")
    api.serve("a")
    refused(api.step("a", "s", X[:1, 0], 1), 404, "stream_not_found")


def test_the_limit_on_streams(start_app):
    api = start_app(max_streams=2)
    api.serve("a")
    ok(api.open("a", "p")), ok(api.open("a", "brief", ttl=0.001))
    time.sleep(0.002)
    ok(api.open("a", "q"))
    response = api.open("a", "r")
    refused(response, 429, "too_many_streams")
    assert response.headers["retry-after"] == "1"
    api.delete("a/streams/p")
    ok(api.open("a", "r"))


def test_a_websocket_pipelines_and_outlives_bad_messages(api):
    y = api.serve("a").forward(X).y
    for id in "pqr":
        ok(api.open("a", id))
    with api.http.websocket_connect("ws://127.0.0.1/v1/cells/a/ws") as socket:
        for garbage, code in ("{", "malformed_body"), ("[]", "invalid_request"):
            socket.send_text(garbage)
            reply = socket.receive_json()
            assert (reply["id"], reply["error"]["code"]) == (None, code)
        socket.send_text(json.dumps({"id": "j", "stream": "p", "x": X[:2, 0].tolist(), "seq": 1}))
        assert_same_bits(socket.receive_json()["y"], y[:2, 0])

        for message in [
            {"id": 1, "stream": "p", "x": X[2:, 0], "seq": 2},
            {"id": 2, "stream": "q", "x": X[:, 1]},
            {"id": 3, "streams": ["q", "r"], "x": X[:, 1:3], "seq": [1, 1]},
            {"id": 4, "stream": "s", "x": X[:, 1], "seq": 1},
        ]:
            socket.send_bytes(pack(message))
        replies = {r["id"]: r for r in (unpack(socket.receive_bytes()) for _ in range(4))}
    assert_same_bits(replies[1]["y"], y[2:, 0])
    assert "seq" in replies[2]["error"]["detail"]
    assert_same_bits(replies[3]["y"], y[:, 1:3])
    assert replies[4]["error"]["code"] == "stream_not_found"

    with (
        pytest.raises(InvalidStatus) as denial,
        api.http.websocket_connect("ws://127.0.0.1/v1/cells/b/ws"),
    ):
        pass
    assert denial.value.response.status_code == 404


def test_an_open_with_the_same_epoch_but_other_fields_is_no_repeat(api):
    h0 = np.ones((1, api.serve("a").descriptor.hidden_size), np.float32)
    ok(api.open("a", "s", epoch=1, h0=h0))
    assert api.open("a", "s", "application/json", epoch=1, h0=h0).status_code == 200
    for fields in {}, {"h0": 2 * h0}, {"c0": h0}, {"h0": h0, "ttl": 5}:
        refused(api.open("a", "s", epoch=1, **fields), 409, "stream_exists", "other fields")
