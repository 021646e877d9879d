"""docs/engine.md says what the engine does, and all of it."""

import re

import pytest

import rnncell
from tests.engine.processes import ROOT

MANUAL = (ROOT / "docs/engine.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("page", ["docs/engine.md", "docs/precision.md"])
def test_the_examples_run(page):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})


def test_every_field_of_the_descriptor_is_there():
    assert [field for field in rnncell.Descriptor.model_fields if f"`{field}`" not in MANUAL] == []


def test_every_public_name_is_documented():
    pages = "".join(page.read_text(encoding="utf-8") for page in (ROOT / "docs").glob("*.md"))
    code = " ".join(re.findall(r"`+([^`]+)`+", pages))
    assert [name for name in rnncell.__all__ if not re.search(rf"\b{name}\b", code)] == []


def test_every_public_name_exists_and_every_error_is_ours():
    for name in rnncell.__all__:
        public = getattr(rnncell, name)
        assert issubclass(public, rnncell.Error) if name.endswith("Error") else callable(public)
