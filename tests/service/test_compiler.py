import pytest

import rnncell
from tests import factories
from tests.engine.processes import python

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
