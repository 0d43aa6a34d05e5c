"""The Python names that users may rely on. A line of the list is never changed or removed."""

import jax_support  # isort: skip  # noqa: F401

import inspect

from harness import ROOT
from harness.public_names import import_public_modules, list_public_names

LISTED = ROOT / "test" / "compatibility" / "python-names.txt"
HINT = "to list them: PYTHONPATH=build/python:test/python python -m harness.public_names"


def test_the_names_are_those_of_the_list():
    listed, present = set(LISTED.read_text().splitlines()), set(list_public_names())
    assert sorted(listed - present) == [], f"these are gone or have changed; {HINT}"
    # The dialect's names follow its definition, so a new op needs no line.
    new = [name for name in present - listed if not name.startswith("te_mlir.dialects.te.")]
    assert sorted(new) == [], f"these are new, and once listed must stay; {HINT}"


def test_what_a_public_module_defines_is_exported_or_has_an_underscore():
    assert [
        f"{module.__name__}.{name}"
        for module in import_public_modules()
        for name, value in vars(module).items()
        if (inspect.isclass(value) or inspect.isfunction(value))
        and value.__module__ == module.__name__
        and not name.startswith("_")
        and name not in module.__all__
    ] == []
