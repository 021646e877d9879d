"""Tools that read signatures, such as those for docs and mocks, work on every public name."""

import inspect

import pytest

import rnncell
import rnnserve.client


def public_functions(value):
    if inspect.isfunction(value):
        return [value]
    methods = inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else []
    return [method for name, method in methods if name == "__init__" or name[0] != "_"]


@pytest.mark.parametrize("package", [rnncell, rnnserve.client], ids=["engine", "client"])
def test_no_annotation_names_what_only_a_type_checker_imports(package):
    unreadable = []
    for name in package.__all__:
        for function in public_functions(getattr(package, name)):
            try:
                inspect.signature(function)
            except NameError:
                unreadable.append(function.__qualname__)
    assert unreadable == []
