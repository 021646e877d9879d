from unittest.mock import Mock

import pytest

import rnncell
from tests import factories
from tests.engine.processes import python
from tests.service.api import ok

PREPARE = """
import asyncio, sys
import anyio, rnncell
from rnnserve.compiler import Compiler

anyio.run_process = None
descriptor = rnncell.Descriptor.model_validate_json(sys.argv[1])
asyncio.run(Compiler("cpu").prepare(descriptor))
print(rnncell.is_compiled(descriptor))
"""


@pytest.mark.slow
def test_a_worker_starts_no_compiler_for_what_another_has_compiled():
    rnncell.precompile(descriptor := factories.descriptor())
    assert python("-c", PREPARE, descriptor.model_dump_json()) == "True"


def test_a_training_loop_asks_once_whether_its_cell_is_compiled(api, monkeypatch):
    rnncell.precompile(descriptor := factories.descriptor(), backward=True)
    monkeypatch.setattr(rnncell, "is_compiled", asked := Mock(wraps=rnncell.is_compiled))
    ok(api.create("a", descriptor))
    x = factories.inputs(descriptor)["x"]
    for seed in range(3):
        version = ok(api.upload("a", factories.weights(descriptor, seed)))["version"]
        ok(api.send("POST", "a/backward", {"x": x, "version": version}))
    assert sorted(call.args[1] for call in asked.call_args_list) == [False, True]
