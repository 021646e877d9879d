"""The drop-ins give torch.nn's results and gradients, for each form of call."""

import pytest

from tests.torch.checks import KINDS, check, leaves, pair, torch, trained_once, with_gradients

pack = torch.nn.utils.rnn.pack_padded_sequence

MODULES = [
    *((kind, {}) for kind in KINDS),
    *((kind, {"num_layers": 3, "bidirectional": True, "dropout": 0.3}) for kind in KINDS),
    *((kind, {"num_layers": 2, "bias": False, "batch_first": True}) for kind in KINDS),
    ("RNN", {"nonlinearity": "relu", "num_layers": 2}),
    ("LSTM", {"proj_size": 4, "num_layers": 2, "bidirectional": True, "batch_first": True}),
    ("LSTM", {"proj_size": 4, "bias": False}),
]


def random_states(module, *batch):
    count = module.num_layers * (1 + module.bidirectional)
    h = torch.randn(count, *batch, module.proj_size or module.hidden_size, requires_grad=True)
    c = torch.randn(count, *batch, module.hidden_size, requires_grad=True)
    return (h, c) if module.mode == "LSTM" else h


@pytest.mark.parametrize("has_states", [False, True])
@pytest.mark.parametrize("form", ["dense", "unbatched", "sorted", "unsorted"])
@pytest.mark.parametrize(("kind", "options"), MODULES)
def test_results_and_gradients(kind, options, form, has_states):
    def program(module):
        shape = (4, 9, 5) if module.batch_first else (9, 4, 5)
        x = torch.randn((9, 5) if form == "unbatched" else shape, requires_grad=True)
        batch = () if form == "unbatched" else (4,)
        states = random_states(module, *batch) if has_states else None
        given = x
        if form in ("sorted", "unsorted"):
            lengths = [9, 5, 5, 1] if form == "sorted" else [5, 1, 9, 6]
            given = pack(x, lengths, module.batch_first, enforce_sorted=form == "sorted")
        result = module(given, states)
        assert type(result[0]) is type(given)
        return with_gradients(module, result, x, states)

    check(pair(kind, **options), program)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_has_no_dropout_and_no_graph(kind, mode):
    def program(module):
        with mode():
            result = module.eval()(torch.randn(6, 3, 5))
        assert not any(leaf.requires_grad for leaf in leaves(result))
        return result

    check(pair(kind, num_layers=2, dropout=0.5), program)


@pytest.mark.parametrize("frozen", ["weight_hh", "_l0", "_"])
@pytest.mark.parametrize("kind", KINDS)
def test_frozen_parameters_get_no_gradient(kind, frozen):
    def program(module):
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(frozen not in name)
        return trained_once(module)

    check(pair(kind, num_layers=2), program)


@pytest.mark.parametrize("used", [0, 1, 2])
def test_a_loss_on_one_output_of_a_strided_input(used):
    def program(module):
        output = leaves(module(torch.randn(6, 3, 10)[..., ::2]))[used]
        output.sum().backward()
        return [parameter.grad for parameter in module.parameters()]

    check(pair("LSTM"), program)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_of_changing_sizes(kind, threads):
    def program(module):
        results = []
        for steps, batch in [(37, 17), (40, 17), (33, 17), (38, 2), (4, 40)]:
            module.zero_grad()
            x = torch.randn(steps, batch, 24, requires_grad=True)
            lengths = torch.randint(1, steps + 1, (batch,))
            y, _ = module(pack(x, lengths, enforce_sorted=False))
            results.append(with_gradients(module, y.data / 8, x))
        return results

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(pair(kind, 24, 72, bidirectional=True), program)
    finally:
        torch.set_num_threads(before)


BAD_CALLS = {
    "width": lambda: (torch.zeros(6, 3, 4),),
    "axes": lambda: (torch.zeros(6, 3, 1, 5),),
    "no steps": lambda: (torch.zeros(0, 3, 5),),
    "type": lambda: (torch.zeros(6, 3, 5, dtype=torch.float64),),
    "state's batch": lambda: (torch.zeros(6, 3, 5), torch.zeros(1, 2, 7)),
    "state's axes": lambda: (torch.zeros(6, 5), torch.zeros(1, 1, 7)),
    "packed state": lambda: (pack(torch.zeros(6, 2, 5), [6, 2]), torch.zeros(1, 3, 7)),
}


@pytest.mark.parametrize("fault", BAD_CALLS)
def test_a_bad_call_raises_pytorchs_error(fault):
    messages = []
    for module in pair("GRU"):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            module(*BAD_CALLS[fault]())
        messages.append(repr(caught.value))
    assert messages[0] == messages[1]
