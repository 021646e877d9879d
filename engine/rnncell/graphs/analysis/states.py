"""Which outputs continue which inputs from one run to the next."""

import json
import re
from typing import NamedTuple

from rnncell.errors import DescriptorError, listed
from rnncell.graphs.analysis.flow import DataFlow
from rnncell.graphs.analysis.interface import Interface
from rnncell.graphs.description import fits, shown
from rnncell.model.signature import TensorSpec

# Words that tell a state's input from its output, and not one state from another.
_TENSES = {
    *("in", "input", "init", "initial", "old", "past", "prev", "previous"),
    *("out", "output", "final", "last", "new", "next", "present", "n"),
}


class Pairing(NamedTuple):
    states: dict[str, str]
    why_none: str | None = None  # with the descriptor to write


def pair_states(interface: Interface, flow: DataFlow, stated: dict[str, str] | None) -> Pairing:
    """The descriptor's states if it has any, and otherwise those that are beyond doubt."""
    return _found_pairing(interface, flow) if stated is None else _stated_pairing(interface, stated)


def _stated_pairing(interface: Interface, states: dict[str, str]) -> Pairing:
    for name, output in states.items():
        before = interface.inputs[name]
        after = interface.outputs[output]
        if not _are_alike(before, after):
            raise DescriptorError(
                f"states: {name!r:.260} is {before.dtype} {shown(before.shape)}, so "
                f"{output!r:.260}, which is {after.dtype} {shown(after.shape)}, cannot continue it"
            )
    if interface.inputs.keys() == {*states, *interface.constants}:
        raise DescriptorError("states: one input must be left that is neither state nor constant")
    return Pairing({name: states[name] for name in interface.inputs if name in states})


def _found_pairing(interface: Interface, flow: DataFlow) -> Pairing:
    """Apart from the constants and the first input and output, pair in order, by equal shapes."""
    inputs = [name for name in interface.inputs if name not in interface.constants][1:]
    outputs = list(interface.outputs)[1:]
    states: dict[str, str] = {}
    free = list(outputs)
    for name in inputs:
        if _could_be_state(name, interface.inputs[name]):
            for output in free:
                if _are_alike(interface.inputs[name], interface.outputs[output]):
                    states[name] = output
                    free.remove(output)
                    break

    left_over = [name for name in inputs if name not in states]
    if left_over:
        doubt = f"no output continues {listed(left_over)}"
        scalars = [name for name in left_over if interface.inputs[name].shape == ()]
        if not scalars:
            return _refusal(doubt, states, ", or fix such an input under `constants`")
        example = f'{{"constants": {{{json.dumps(scalars[0]):.260}: VALUE}}}}'
        return _refusal(doubt, states, f". Or, if it never changes, just give its value: {example}")
    for name, output in states.items():
        if output not in flow.affected_by(name):
            return _refusal(f"{output!r:.260} does not depend on {name!r:.260}", states)
    for name, output in states.items():
        rivals = [
            other
            for other in outputs
            if _are_alike(interface.inputs[name], interface.outputs[other])
        ]
        carrying = flow.carrying(name)
        by_name = [other for other in rivals if _have_one_stem(name, other)]
        by_structure = [other for other in rivals if other in carrying]
        for witness, favoured in (("names", by_name), ("graph's structure", by_structure)):
            if favoured and output not in favoured:
                doubt = (
                    f"by the order, {output!r:.260} continues {name!r:.260}, but by the {witness} "
                    f"{favoured[0]!r:.260} does"
                )
                return _refusal(doubt, _swapped(states, output, favoured[0]))
    return Pairing(states)


def _refusal(doubt: str, likely: dict[str, str], alternative: str = "") -> Pairing:
    example = json.dumps({"states": likely}, ensure_ascii=False)
    advice = f"Say which the states are in a descriptor, such as {example:.4000}{alternative}"
    return Pairing({}, f"{doubt}. {advice}")


def _swapped(states: dict[str, str], one: str, other: str) -> dict[str, str]:
    swaps = {one: other, other: one}
    return {name: swaps.get(output, output) for name, output in states.items()}


def _are_alike(before: TensorSpec, after: TensorSpec) -> bool:
    return before.dtype == after.dtype and fits(before.shape, after.shape)


def _could_be_state(name: str, spec: TensorSpec) -> bool:
    """Lengths and masks often have an output of their shape, and zero is no default for them."""
    open_sizes = sum(isinstance(size, str) for size in spec.shape)
    return spec.dtype.startswith("float") and open_sizes <= 1 and "mask" not in name.lower()


def _have_one_stem(name: str, other: str) -> bool:
    stem = _stem(name)
    return stem == _stem(other) and any(map(str.isalpha, stem))


def _stem(name: str) -> str:
    """`h0`, `hn`, `h_n` and `new_h` all give `h`, and `cache_in_2` gives `cache2`."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]|\d+", name)]
    stem = "".join(word for word in words if word not in _TENSES)
    return stem[0] if re.fullmatch("[hc][0ntx]", stem) else stem
