"""The JavaScript module, in Node and in Chromium, and the examples of docs/live.md."""

import contextlib
import json
import re
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

from rnnserve.client import Client
from tests import optional
from tests.browser import chromium
from tests.engine.processes import ROOT
from tests.service.live import voices
from tests.service.servers import Server

pytestmark = pytest.mark.slow

KEY = "a-secret"
X = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)

# One script for both places. It gets the module's Client, the server's URL, credentials and X.
SCRIPT = """async (Client, url, credentials, x) => {
  const client = new Client(url, credentials);
  const refusal = (promise) => promise.then(() => "none", (error) => error.code);
  const drain = async (call) => {
    const output = [];
    for await (const chunk of call) output.push(...chunk);
    return output;
  };

  const ownStream = () => client.request("PUT", "/v1/cells/lstm/streams/own", {});

  const call = await client.live("lstm");
  const bytes = new Uint8Array(Float32Array.from(x.flat()).buffer);
  call.send(bytes.subarray(0, 7));
  call.send(bytes.subarray(7));
  call.end();

  const socket = await client.socket("lstm");
  const stream = await socket.open();
  const steps = await Promise.all(x.map((frame) => stream.step([Float32Array.from(frame)])));
  await stream.close();

  await client.request("DELETE", `/v1/cells/lstm/streams/${(await ownStream()).id}`);

  const bad = await client.live("lstm");
  bad.send([NaN, 0, 0, 0, 0]);
  const result = {
    live: await drain(call),
    steps: steps.flat(2),
    forward: (await client.forward("lstm", { x: x.map((frame) => [frame]) })).y.flat(2),
    refusals: [
      await refusal(drain(bad)),
      await refusal(stream.step([x[0]])),
      await refusal(client.live("lstm", { format: "s16" })),
      await refusal(new Client(url, { token: "wrong" }).socket("lstm")),
    ],
  };
  socket.close();
  return result;
}"""


class Site(BaseHTTPRequestHandler):
    """An empty page, on another origin."""

    def do_GET(self):
        self.send_response(200)
        self.send_header("content-type", "text/html")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Site) as site:
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever).start()
        yield site
        site.shutdown()


@pytest.fixture(scope="module")
def server(tmp_path_factory, site):
    server = Server(tmp_path_factory.mktemp("js") / "data", admin_key=KEY, allowed_origins=site.url)
    server.api.http.headers["authorization"] = f"Bearer {KEY}"
    with contextlib.closing(server.api.http):
        try:
            server.start()
            server.y = server.api.serve("lstm").forward(X[:, None]).y.ravel()
            voices.serve(server.api, "gtcrn", voices.echo())
            yield server
        finally:
            server.kill()


def token_for(server, model):
    with Client(server.url, KEY) as client:
        return client.create_token(model)["token"]


def in_node(code, server, folder):
    (folder / "rnnserve.mjs").write_bytes(server.api.http.get("/rnnserve.js").content)
    (folder / "main.mjs").write_text(code)
    command = [optional.node(), folder / "main.mjs"]
    return subprocess.check_output(command, text=True, env={"RNNSERVE_KEY": KEY}, timeout=60)


def check(result, server):
    for way in "live", "steps", "forward":
        np.testing.assert_array_equal(np.float32(result[way]), server.y)
    refusals = ["invalid_tensor", "stream_not_found", "invalid_request", "unauthorized"]
    assert result["refusals"] == refusals


def test_in_node(server, tmp_path):
    arguments = json.dumps([server.url, {"key": KEY}, X.tolist()])
    code = f"""import {{ Client }} from "./rnnserve.mjs";
        console.log(JSON.stringify(await ({SCRIPT})(Client, ...{arguments})));"""
    check(json.loads(in_node(code, server, tmp_path)), server)


def test_a_list_that_is_not_pcm_is_refused(server, tmp_path):
    code = f"""import {{ Client }} from "./rnnserve.mjs";
        const client = new Client("{server.url}", {{ key: "{KEY}" }});
        const call = await client.live("gtcrn", {{ format: "s16" }});
        for (const samples of [[0.5], [40000], [-32768, 0, 32767]]) {{
          try {{ call.send(samples); }} catch (error) {{ console.log(error.name); }}
        }}
        call.end();
        let count = 0;
        for await (const samples of call) count += samples.length;
        console.log(count);"""
    assert in_node(code, server, tmp_path).split() == ["TypeError", "TypeError", "3"]


def test_in_chromium_from_a_listed_origin_and_from_another(server, site):
    arguments = [server.url, {"token": token_for(server, "lstm")}, X.tolist()]
    run = f"async (given) => ({SCRIPT})((await import(given[0] + '/rnnserve.js')).Client, ...given)"
    with chromium() as browser:
        page = browser.new_page()
        page.goto(site.url)
        check(page.evaluate(run, arguments), server)

        read = "(url) => fetch(url).then((reply) => reply.status, () => 'blocked')"
        assert page.evaluate(read, f"{server.url}/healthz") == 200
        page.goto(site.url.replace("127.0.0.1", "localhost"))
        assert page.evaluate(read, f"{server.url}/healthz") == "blocked"


def test_the_manuals_python_runs(server, monkeypatch):
    monkeypatch.setenv("RNNSERVE_KEY", KEY)
    text = (ROOT / "docs/live.md").read_text("utf-8")
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    assert "http://127.0.0.1:8000" in code
    exec(code.replace("http://127.0.0.1:8000", server.url), {})
