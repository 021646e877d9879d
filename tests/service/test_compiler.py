import pytest

import rnncell
from tests import factories
from tests.engine.processes import python
from tests.service.api import ok

PREPARE = """
import asyncio, sys
import anyio, rnncell
from rnnserve.models.compiler import Compiler
from rnnserve.models.kinds import outline_of

anyio.run_process = None
descriptor = rnncell.Descriptor.model_validate_json(sys.argv[1])
asyncio.run(Compiler("cpu").prepare(outline_of(descriptor)))
print(rnncell.is_compiled(descriptor))
"""


@pytest.mark.slow
def test_a_worker_starts_no_compiler_for_what_another_has_compiled():
    rnncell.precompile(descriptor := factories.descriptor())
    assert python("-c", PREPARE, descriptor.model_dump_json()) == "True"


def test_a_training_loop_plans_only_in_its_first_round(api, monkeypatch):
    rnncell.precompile(descriptor := factories.descriptor(), backward=True)
    ok(api.create("a", descriptor))
    x = factories.inputs(descriptor)["x"]
    for seed in range(3):
        version = ok(api.upload("a", factories.weights(descriptor, seed)))["version"]
        ok(api.send("POST", "a/backward", {"x": x, "version": version}))
        monkeypatch.setattr("rnncell.cpu.planning.planner.Program", None)
