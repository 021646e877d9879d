"""Pushing a module, and what the commands say of PyTorch's checkpoints."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rnnserve.client import Invalid
from tests import optional

FILES = Path(__file__).parents[1] / "importers/user_files"
BARE = FILES / "pt-state-dict-bare/model.pt"
KERAS = FILES / "k3-conv1d/model.keras"


@pytest.mark.parametrize("graph", [False, True])
def test_a_pushed_module_streams(client, name, graph):
    torch = optional.module("torch")
    module = torch.nn.GRU(4, 6)
    sent = []
    example = torch.zeros(2, 1, 4)
    info = client.push(
        name, module, lambda *state: sent.append(state), example=example, graph=graph
    )
    assert info["type"] == ("graph" if graph else "cell")
    assert sent
    x = torch.randn(9, 3, 4)
    expected = module(x)[0].detach()
    assert_allclose(client.forward(name, x.numpy()).out, expected, atol=1e-5)
    with client.stream(name) as stream:
        chunks = [stream.step(chunk.numpy()) for chunk in x[:, 0].split(4)]
    assert_allclose(np.concatenate(chunks), expected[:, 0], atol=1e-5)


def test_a_module_needs_an_example(client, name):
    with pytest.raises(Invalid, match=r"got a GRU.*example=x"):
        client.push(name, optional.module("torch").nn.GRU(4, 6))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([BARE], "a --descriptor file's input_layers"),
        ([BARE], "--prefix ('lstm') serves"),
        ([BARE, "--prefix", "a prefix"], "'a prefix' must pick"),
        ([KERAS, "--prefix", "absent"], "Without --prefix, the file is read whole"),
        ([KERAS, "--graph", "--prefix", "lstm"], "--prefix is for cells"),
        ([KERAS, "--graph", "--prefix", "lstm"], "by its file, --graph or --descriptor"),
        ([FILES / "pt-quantized/model.pt"], "--dtype int8"),
    ],
)
def test_errors_speak_of_flags(run, arguments, words):
    assert words in run("push", *arguments, fails=True)


@pytest.mark.slow
def test_the_commands_say_which_axes_they_assume(run, start_server):
    file = FILES / "pt-batch-first-as-sent/model.pt"
    server = start_server(file)
    pushed = run("push", file, "--url", server.url)
    for text in run("inspect", file), pushed, server.log.read_text().replace('\\"', '"'):
        assert "x is time-major" in text
        assert '--descriptor file that holds {"activation_format": "ntc"}' in text
