"""The pages about models, streams and metrics, on a server with keys."""

import json
import re

import numpy as np
import onnx
import pytest

from tests import factories
from tests.console.tabs import HOSTILE, PHONE, expect
from tests.service.api import ok
from tests.service.graphs import SMOOTHER, smoother
from tests.service.servers import wait_until

pytestmark = pytest.mark.slow

ADMIN = "admin-4f0c9d1e"
PHONES = "phones-b7e2a90c"


@pytest.fixture(scope="module")
def server(start_server):
    server = start_server(keys=f"deploys:admin:{ADMIN},phones:inference:{PHONES}")
    server.api.http.headers["authorization"] = f"Bearer {ADMIN}"
    return server


@pytest.fixture(autouse=True)
def api(server):
    """Each test begins without models."""
    for model in ok(server.api.http.get("/v1/cells"))["cells"]:
        server.api.delete(model["name"]).raise_for_status()
    return server.api


def choose_file(tab, name, contents):
    file = {"name": name, "mimeType": "application/octet-stream", "buffer": contents}
    tab.page.get_by_label("File", exact=True).set_input_files(file)


def test_a_key_is_asked_for_and_stays_out_of_addresses(open_tab, server):
    tab = open_tab("models")
    expect(tab.page.get_by_label("Key")).to_be_focused()
    tab.expected_failures.append(401)
    tab.page.keyboard.type("wrong\n")
    expect(tab.alert).to_have_text("The server does not know this key.")

    tab.page.keyboard.type(f" {ADMIN} \n")  # over the wrong one, which is selected
    tab.expect_heading("Models")
    tab.page.reload()
    tab.expect_heading("Models")
    assert ADMIN not in " ".join([tab.page.url, *tab.urls, server.log.read_text()])
    assert tab.page.context.storage_state() == {"cookies": [], "origins": []}

    tab.button("Sign out").click()
    tab.expect_heading("Sign in")
    assert tab.page.evaluate("sessionStorage.length") == 0


def test_empty_and_missing_things_are_explained(open_tab, api):
    tab = open_tab(key=ADMIN)
    tab.expect_heading("No models yet")
    tab.go("audio")
    tab.expect_heading("No audio models yet")
    tab.go("elsewhere")
    tab.expect_heading("There is no such page")

    tab.expected_failures.append(404)
    tab.go("models/gone")
    expect(tab.page.get_by_text("named 'gone'")).to_be_visible()
    api.serve("gone")
    tab.button("Try again").click()
    tab.expect_heading("gone")
    tab.go("streams")
    tab.expect_heading("No open streams")


def test_a_model_is_uploaded_replaced_and_rolled_back(open_tab, api):
    tab = open_tab("models", key=ADMIN)
    tab.button("Upload a model").click()
    choose_file(tab, "my smoother (1).onnx", SMOOTHER)
    tab.page.get_by_label("Descriptor").select_option("My own")
    tab.page.get_by_label("JSON").fill('{"shapes": {"frame": [1, 4], "level": [1, 4]}}')
    tab.button("Upload").click()
    tab.expect_heading("my-smoother-1")
    first = ok(api.get("my-smoother-1"))
    assert first["descriptor"]["shapes"]["frame"] == [1, 4]
    expect(tab.page.get_by_text(first["why"])).to_be_visible()
    expect(tab.row("next_level")).to_contain_text("float32")

    tab.button("Upload a version").click()
    choose_file(tab, "faster.onnx", smoother(0.75))
    tab.button("Upload").click()
    expect(tab.row("the key deploys")).to_have_count(2)
    second = ok(api.get("my-smoother-1"))
    assert second["version"] != first["version"]
    assert second["descriptor"] == first["descriptor"]

    tab.button("Roll back to this").click()
    tab.button("Roll back").click()
    expect(tab.row(first["version"][:12])).to_contain_text("current")
    assert ok(api.get("my-smoother-1"))["version"] == first["version"]

    tab.button("Upload a version").click()
    choose_file(tab, "other.safetensors", factories.cell(factories.descriptor()).to_bytes())
    tab.page.get_by_label("Descriptor").select_option("None")
    tab.button("Upload").click()
    expect(tab.page.get_by_text("the signature has changed")).to_be_visible()


def test_a_refused_upload_says_why_and_changes_nothing(open_tab, api):
    api.serve("taken")
    version = ok(api.get("taken"))["version"]
    tab = open_tab("models", key=ADMIN)
    tab.button("Upload a model").click()
    choose_file(tab, "taken.onnx", smoother(0.75))
    tab.button("Upload").click()
    expect(tab.alert).to_contain_text("There is a model named taken")

    tab.expected_failures.append(422)
    choose_file(tab, "notes.txt", b"not a model")
    with tab.page.expect_response("**/v1/cells/notes") as response:
        tab.button("Upload").click()
    expect(tab.alert).to_have_text(response.value.json()["detail"])
    models = ok(api.http.get("/v1/cells"))["cells"]
    assert [model["version"] for model in models] == [version]


def test_an_inference_key_is_offered_no_changes(open_tab, api):
    api.serve("a")
    api.serve("a", seed=1)
    tab = open_tab("models/a", key=PHONES)
    expect(tab.row("earlier")).to_be_visible()
    expect(tab.page.get_by_role("main").get_by_role("button")).to_have_count(0)


def test_streams_are_paged_filtered_and_closed(open_tab, api):
    api.serve("a")
    for number in range(51):
        ok(api.open("a", f"call-{number:02}"))
    as_phones = {"authorization": f"Bearer {PHONES}"}
    ok(api.http.put("/v1/cells/a/streams/call-00", headers=as_phones))

    tab = open_tab("streams", key=ADMIN)
    expect(tab.row("call-")).to_have_count(50)
    tab.button("Next").click()
    expect(tab.row("call-")).to_have_count(2)
    tab.page.get_by_label("Owner").fill("phones")
    tab.page.keyboard.press("Enter")
    expect(tab.row("call-")).to_have_count(1)

    tab.button("Close").click()
    tab.button("Close stream").click()
    tab.expect_heading("No open streams")
    assert api.http.get("/v1/cells/a/streams/call-00", headers=as_phones).status_code == 404
    ok(api.get("a/streams/call-00"))


def test_the_charts_follow_the_traffic_and_say_when_they_cannot(open_tab, api):
    cell = api.serve("charted")
    x = np.ones((1, cell.descriptor.input_size), np.float32)
    ok(api.open("charted", "s"))
    tab = open_tab(key=ADMIN)
    tab.page.get_by_label("Show").select_option("charted")

    def figure(title):
        return tab.page.get_by_role("region", name=title).locator("strong").first

    expect(figure("Open streams")).to_have_text("1")
    titles = "Requests a second", "Errors a second", "Stream steps a second", "Latency"
    conflicts = []

    def traffic_shows():
        ok(api.step("charted", "s", x, "any"))
        conflicts.append(api.step("charted", "s", x, 10**6))
        return all(re.search("[1-9]", figure(title).inner_text()) for title in titles)

    wait_until(traffic_shows)
    row = ["409", "step", "charted", f"{len(conflicts):,}"]
    expect(tab.row("charted").get_by_role("cell")).to_have_text(row)

    tab.expected_failures.append("ERR_INTERNET_DISCONNECTED")
    tab.page.context.set_offline(True)
    expect(tab.alert).to_contain_text("The figures have stopped")
    tab.go("models")
    tab.expect_heading("The server does not answer")
    tab.page.context.set_offline(False)
    tab.button("Try again").click()
    expect(tab.row("charted")).to_be_visible()


def test_a_quantile_is_of_the_requests_between_two_readings(open_tab):
    def reading(*counts):
        bucket = 'rnnserve_request_duration_seconds_bucket{{cell="a",le="{}",route="step"}} {}'
        return "\n".join(map(bucket.format, ["0.01", "0.05", "0.1", "+Inf"], counts, strict=True))

    quantiles = open_tab(key=ADMIN).page.evaluate(
        """async (readings) => {
            const { parseMetrics, quantile } = await import("/console/metrics/prometheus.js");
            const [before, after] = readings.map((text) => parseMetrics(text).get("a").latency);
            return [0.1, 0.5, 0.99].map((share) => quantile(share, before, after));
        }""",
        [reading(500, 500, 500, 500), reading(520, 580, 595, 600)],
    )
    np.testing.assert_allclose(quantiles, [0.005, 0.03, 0.1])


def test_a_recording_needs_no_key_in_an_address_and_outlives_its_model(open_tab, api):
    audio = {"rate": 8000, "frame": 4, "hop": 4, "output": "samples"}
    descriptor = json.dumps({"audio": audio})
    ok(api.http.put("/v1/cells/a", content=SMOOTHER, params={"descriptor": descriptor}))
    tab = open_tab("audio", key=PHONES, permissions=["microphone"])
    tab.button("Record").click()
    expect(tab.page.get_by_label("Position")).not_to_have_value("0")
    assert [url for url in tab.urls if PHONES in url or "token~" in url] == []

    api.delete("a").raise_for_status()
    expect(tab.alert).to_contain_text("'a'")
    expect(tab.button("Record")).to_be_visible()
    expect(tab.button("Play the result")).to_be_enabled()


def test_hostile_names_stay_text_and_fit_a_phone(open_tab, api):
    model = onnx.load_from_string(SMOOTHER)
    model.graph.input[0].name = model.graph.node[1].input[0] = HOSTILE
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_param = HOSTILE
    name = "w" * 128
    ok(api.put_file(name, model.SerializeToString()))
    ok(api.open(name, "w" * 128))

    tab = open_tab(f"models/{name}", key=ADMIN, **PHONE)
    expect(tab.page.get_by_text(HOSTILE, exact=True)).to_be_visible()
    expect(tab.page.locator("main img, main script")).to_have_count(0)
    tab.assert_fits_the_screen()
    for title in "Overview", "Models", "Streams", "Audio":
        tab.page.get_by_role("navigation").get_by_role("link", name=title).tap()
        tab.expect_heading(title)
        tab.assert_fits_the_screen()
