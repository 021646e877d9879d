"""The audio page, with real models and a real recording."""

import io

import numpy as np
import pytest
import soxr

import rnncell
from tests import optional
from tests.console.tabs import HOSTILE, PHONE, expect

soundfile = optional.module("soundfile")

pytestmark = pytest.mark.slow

RATE = 16_000


@pytest.fixture(scope="module")
def gtcrn_file(shared):
    return shared / "models/gtcrn/gtcrn.onnx"


@pytest.fixture(scope="module")
def server(start_server, gtcrn_file):
    return start_server(gtcrn_file, "--descriptor", "gtcrn")


@pytest.fixture(scope="module")
def gtcrn(gtcrn_file):
    return rnncell.load(gtcrn_file, descriptor="gtcrn")


def wav(samples, rate=RATE, subtype="FLOAT"):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format="WAV")
    return file.getvalue()


def drop(tab, name, contents):
    expect(tab.button("Record")).to_be_visible()
    transfer = tab.page.evaluate_handle(
        """([name, hex]) => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([Uint8Array.fromHex(hex)], name));
            return transfer;
        }""",
        [name, contents.hex()],
    )
    tab.page.dispatch_event("main", "drop", {"dataTransfer": transfer})


def wait_until_done(tab):
    expect(tab.page.get_by_role("status")).to_contain_text("Done")


def saved(tab, what):
    with tab.page.expect_download() as download:
        tab.button(f"Save the {what}").click()
    return download.value.path()


def saved_sound(tab, which):
    return soundfile.read(saved(tab, f"{which} as WAV"), dtype="float32")


def noise_floor(samples):
    """The level of the quieter stretches, in decibels."""
    stretches = samples[: len(samples) // 512 * 512].reshape(-1, 512)
    return 10 * np.log10(np.percentile((stretches**2).mean(axis=1), 20))


def brightness(tab, picture):
    return tab.page.get_by_role("img", name=picture).evaluate(
        """(canvas) => {
            const { width, height } = canvas;
            const { data } = canvas.getContext("2d").getImageData(0, 0, width, height);
            return data.reduce((sum, value, i) => sum + (i % 4 < 3) * value, 0) / data.length;
        }"""
    )


def note_what_plays(tab):
    """The page's `played` gets the beginning of each sound, and the offset from which it plays."""
    tab.page.evaluate(
        """() => {
            const { start } = AudioBufferSourceNode.prototype;
            window.played = [];
            AudioBufferSourceNode.prototype.start = function (when, offset) {
                played.push({ offset, samples: [...this.buffer.getChannelData(0).slice(0, 4000)] });
                start.call(this, when, offset);
            };
        }"""
    )


def test_a_newcomer_sees_and_hears_a_recording_cleaned(open_tab, recording, gtcrn):
    tab = open_tab()
    tab.page.get_by_role("link", name="Try it").click()
    drop(tab, f"{HOSTILE}.wav", wav(recording))
    wait_until_done(tab)
    expect(tab.page.get_by_text(f"{HOSTILE}.wav")).to_be_visible()

    original, _ = saved_sound(tab, "original")
    result, rate = saved_sound(tab, "result")
    assert rate == RATE
    np.testing.assert_array_equal(original, recording)
    np.testing.assert_allclose(result, gtcrn.forward(recording).out, rtol=0, atol=1e-6)
    assert noise_floor(result) < noise_floor(original) - 15
    for picture in "Waveform", "Spectrogram":
        cleaned = brightness(tab, f"{picture} of the result")
        assert 0 < cleaned < brightness(tab, f"{picture} of the original")

    note_what_plays(tab)
    tab.button("Play the original").press("Enter")
    expect(tab.page.get_by_label("Position")).not_to_have_value("0")
    tab.button("Play the result").press("Enter")
    expect(tab.button("Pause the result")).to_be_focused()
    first, second = tab.page.evaluate("played")
    np.testing.assert_array_equal(first["samples"], original[:4000])
    np.testing.assert_array_equal(second["samples"], result[:4000])
    assert first["offset"] == 0 < second["offset"]


def test_the_microphone_is_cleaned_while_it_records(open_tab, gtcrn):
    tab = open_tab("audio", permissions=["microphone"])
    note_what_plays(tab)
    tab.page.get_by_label("Listen live").check()
    tab.button("Record").click()
    tab.page.wait_for_function("() => document.querySelector('[type=range]')?.value >= 3")
    assert brightness(tab, "Spectrogram of the result") > 0
    tab.button("Stop").click()
    wait_until_done(tab)

    original, rate = saved_sound(tab, "original")
    result, _ = saved_sound(tab, "result")
    assert len(result) == len(original) >= 2.9 * rate
    assert np.abs(result).max() > 0.05
    assert noise_floor(result) < noise_floor(original) - 15
    expected = soxr.resample(gtcrn.forward(soxr.resample(original, rate, RATE)).out, RATE, rate)
    length = min(len(expected), len(result))
    np.testing.assert_allclose(result[:length], expected[:length], rtol=0, atol=1e-4)
    heard = np.float32(tab.page.evaluate("played.at(-1).samples"))
    assert heard.any()
    assert heard.tobytes() in result.tobytes()


def test_leaving_the_page_ends_a_recording(open_tab):
    tab = open_tab("audio", permissions=["microphone"])
    with tab.page.expect_websocket() as socket:
        tab.button("Record").click()
    expect(tab.button("Stop")).to_be_visible()
    with socket.value.expect_event("close"):
        tab.go("models")


def test_a_stereo_file_at_another_rate_is_taken_on_a_phone(open_tab, recording, tmp_path):
    speech = recording[: 2 * RATE]
    left = soxr.resample(speech, RATE, 44_100)
    path = tmp_path / "stereo.wav"
    path.write_bytes(wav(np.stack([left, 0 * left], axis=1), 44_100, "PCM_24"))

    tab = open_tab("audio", **PHONE)
    with tab.page.expect_file_chooser() as chooser:
        tab.button("Open a file").tap()
    chooser.value.set_files(path)
    wait_until_done(tab)
    tab.assert_fits_the_screen()
    original, rate = saved_sound(tab, "original")
    assert rate == RATE
    assert np.std(original - speech / 2) < 0.03 * np.std(speech / 2)  # the resamplers differ


def test_what_gives_no_sound_is_explained(open_tab, recording):
    tab = open_tab("audio", permissions=[])
    tab.button("Record").click()
    expect(tab.alert).to_contain_text("may not use the microphone")
    drop(tab, "notes.wav", b"not a sound")
    expect(tab.alert).to_contain_text("notes.wav holds no sound")
    drop(tab, "empty.wav", wav(recording[:0]))
    expect(tab.alert).to_contain_text("empty.wav holds no sound")
    drop(tab, "short.wav", wav(recording[:100]))
    wait_until_done(tab)
    expect(tab.alert).to_have_count(0)


def test_a_spectrum_is_numpys(open_tab, recording):
    samples = recording[RATE : RATE + 512]
    levels = open_tab().page.evaluate(
        """async (samples) => {
            const { Spectrum } = await import("/console/audio/spectrum.js");
            const spectrum = new Spectrum(512);
            spectrum.analyse(samples, 256);
            return Array.from({ length: 257 }, (_, bin) => spectrum.decibels(bin));
        }""",
        samples.tolist(),
    )
    window = np.hanning(513)[:-1]
    amplitudes = 2 * np.abs(np.fft.rfft(samples * window)) / window.sum()
    np.testing.assert_allclose(levels, 20 * np.log10(amplitudes), atol=1e-6)


def test_an_uploaded_silero_draws_its_probabilities(open_tab, recording, shared):
    file = shared / "models/silero_vad/silero_vad.onnx"
    tab = open_tab("models")
    tab.button("Upload a model").click()
    tab.page.get_by_label("File", exact=True).set_input_files(file)
    tab.page.get_by_label("Descriptor").select_option("silero")
    tab.button("Upload").click()
    tab.expect_heading("silero_vad")

    tab.go("audio/gtcrn")
    drop(tab, "noisy.wav", wav(recording))
    wait_until_done(tab)
    tab.page.get_by_label("Model").select_option("silero_vad")
    rows = np.loadtxt(saved(tab, "result as CSV"), delimiter=",", skiprows=1)
    expected = rnncell.load(file, descriptor="silero").forward(recording).out
    np.testing.assert_allclose(rows[:, 0], 0.032 * np.arange(len(expected)))
    np.testing.assert_allclose(rows[:, 1:], expected, rtol=0, atol=1e-6)
    assert brightness(tab, "Plot of the result") > 0
