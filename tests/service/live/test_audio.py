"""Live sockets of audio models: formats, rates and the end."""

import io
from contextlib import ExitStack

import numpy as np
import pytest
import soxr

import rnncell
from rnnserve.client import Client, Invalid
from rnnserve.http.app import create_app
from rnnserve.streams.live.formats import FORMATS
from rnnserve.support.settings import Settings
from tests import optional
from tests.service.api import Api
from tests.service.in_process import serving
from tests.service.live import voices
from tests.service.live.sockets import END, denial, open_socket, read_to_close, through

SAMPLES = np.random.default_rng(0).uniform(-0.5, 0.5, 5000).astype(np.float32)
PCM = np.int16(SAMPLES * 65535)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """One for all, since reading an uploaded graph takes a second."""
    threads = rnncell.get_num_threads()
    settings = Settings(data_dir=tmp_path_factory.mktemp("audio"))
    with serving(settings, create_app(settings)) as http:
        api = Api(http)
        voices.serve(api, "echo", voices.echo())
        voices.serve(api, "meter", voices.meter())
        yield api
    rnncell.set_num_threads(threads)


def floats(data):
    return np.frombuffer(data, np.float32)


def test_as_many_samples_come_out_as_went_in(api):
    for count in 0, 1, 63, 64, 65, 128, 1024, 5000:
        x = SAMPLES[:count]
        cuts = {"longest": 1 + count // 4}
        out = floats(through(api, "echo/live", x.tobytes(), **cuts))
        np.testing.assert_allclose(out, x, atol=1e-6, strict=True)
        values = floats(through(api, "meter/live", x.tobytes(), **cuts))
        np.testing.assert_allclose(values, voices.metered(x), atol=1e-4)


def test_output_comes_as_soon_as_a_hop_is_complete(api):
    with open_socket(api, "echo/live?format=s16&rate=16000") as socket:
        socket.send(PCM[:200].tobytes())
        assert socket.recv(60) == PCM[:128].tobytes()


def test_sockets_of_all_formats_share_a_batch(api):
    codes = bytes(range(128, 256)) + bytes(range(127))  # without minus zero
    inputs = {"s16": PCM[:700].tobytes(), "mulaw": codes, "f32": SAMPLES[:300].tobytes()}
    with ExitStack() as stack:
        calls = {f: stack.enter_context(open_socket(api, f"echo/live?format={f}")) for f in inputs}

        def send_all():
            for format, call in calls.items():
                call.send(inputs[format])
                call.send(END)

        api.http.portal.call(send_all)
        outputs = {format: read_to_close(call)[0] for format, call in calls.items()}
    np.testing.assert_allclose(floats(outputs.pop("f32")), floats(inputs.pop("f32")), atol=1e-6)
    assert outputs == inputs


def test_mulaw_is_libsndfiles():
    soundfile = optional.module("soundfile")
    raw = {"format": "RAW", "subtype": "ULAW", "samplerate": 8000}
    levels, _ = soundfile.read(io.BytesIO(bytes(range(256))), channels=1, dtype="float32", **raw)
    np.testing.assert_array_equal(FORMATS["mulaw"].decode(bytes(range(256))), levels)
    values = np.arange(-32767, 32768, dtype=np.int16)
    soundfile.write(file := io.BytesIO(), values, **raw)
    assert FORMATS["mulaw"].encode(values / np.float32(32768)).tobytes() == file.getvalue()


def test_loud_output_is_clipped():
    assert FORMATS["s16"].encode(np.float32([1, 9, -1, -9])).tolist() == [32767] * 2 + [-32768] * 2


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100, 48_000])
def test_other_rates_are_soxrs(api, rate):
    for count in 0, 1, 2, 1001, 5000:
        inward = soxr.resample(PCM[:count] / np.float32(32768), rate, 16_000)
        query = f"live?format=s16&rate={rate}"
        values = floats(through(api, f"meter/{query}", PCM[:count].tobytes(), longest=999))
        np.testing.assert_allclose(values, voices.metered(inward), atol=1e-4)

        out = np.frombuffer(through(api, f"echo/{query}", PCM[:count].tobytes()), np.int16)
        assert len(out) == count
        back = np.clip(soxr.resample(inward, 16_000, rate)[:count] * 32768, -32768, 32767)
        np.testing.assert_allclose(out[: len(back)], back, atol=0.6)


@pytest.mark.parametrize("query", ["", "?rate=8000"])
def test_what_is_no_audio_is_named(api, query):
    for data, cause in (SAMPLES + np.inf, "NaN"), (np.float32(PCM), "scal"), (b"123456", "sample"):
        with open_socket(api, f"echo/live{query}") as socket:
            api.http.portal.call(lambda: [socket.send(bytes(data)), socket.send(END)])  # noqa: B023
            _, problem, code = read_to_close(socket)
        assert (problem["code"], code) == ("invalid_tensor", 1008)
        assert cause in problem["detail"]


@pytest.mark.parametrize("rate", ["0", "1", "1000000", "16k"])
def test_a_bad_rate_is_refused(api, rate):
    assert "rate" in denial(api, f"echo/live?rate={rate}")["detail"]


def test_the_python_client(api):
    with Client(str(api.http.base_url)) as client:
        with client.live("echo", format="s16") as call:
            for wrong in SAMPLES, PCM.reshape(-1, 2):
                with pytest.raises(Invalid):
                    call.send(wrong)
            call.send(PCM)
            np.testing.assert_array_equal(call.finish(), PCM, strict=True)
        with client.live("meter") as call:
            with pytest.raises(Invalid, match="use 's16'"):
                call.send(PCM)
            call.send(SAMPLES)
            np.testing.assert_allclose(call.finish(), voices.metered(SAMPLES)[:, None], atol=1e-4)
