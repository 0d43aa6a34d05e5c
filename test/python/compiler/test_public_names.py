"""The Python names that users may rely on. A line of the list is never changed or removed."""

import jax_support  # isort: skip  # noqa: F401

import ast
import inspect
import itertools
import re

from harness import ROOT
from harness.public_names import import_public_modules, list_public_names

LISTED = ROOT / "test" / "compatibility" / "python-names.txt"
HINT = "to list them: PYTHONPATH=build/python:test/python/support python -m harness.public_names"


def parse(line):
    """The name and its bases, the parameters that may go by position, and the others."""
    match = re.fullmatch(r"([\w.]+)\((.*)\)( : \w+)?", line)
    if not match:
        return line, [], []
    arguments = ast.parse(f"def f({match[2].replace('<factory>', '...')}): pass").body[0].args
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    named = [f"{each.arg}={ast.unparse(value)}" if value else each.arg for each, value in keywords]
    arguments.kwonlyargs, arguments.kw_defaults = [], []
    return match[1] + (match[3] or ""), ast.unparse(arguments).split(", "), named


def serves(present, listed):
    """Whether every call of `listed` is one of `present`, which may have more optional keywords."""
    if present.partition("(")[0] != listed.partition("(")[0]:
        return False
    (name, ours, new), (same, theirs, old) = parse(present), parse(listed)
    # A parameter may gain a default, and a function its `*args` or `**kwargs`.
    ours = [each for each in ours if not each.startswith("*") or each in theirs]
    pairs = itertools.zip_longest(ours, theirs, fillvalue="")
    in_order = all(was in (now, now.partition("=")[0]) for now, was in pairs)
    gained = {*new} - {*old}
    return name == same and in_order and {*old} <= {*new} and all("=" in each for each in gained)


def test_a_signature_may_only_gain_optional_keywords():
    assert serves("f(a, b=1, *, c=None, d=2)", "f(a, b=1, *, d=2)")
    assert serves("f(a=0, b=1, *rest)", "f(a, b=1)")
    for changed in (
        "f(a, b)",
        "f(a, b=2)",
        "f(a, c=0, b=1)",
        "f(a, b=1, *, c)",
        "f(a)",
        "g(a, b=1)",
    ):
        assert not serves(changed, "f(a, b=1)")


def test_the_names_are_those_of_the_list():
    listed, present = set(LISTED.read_text().splitlines()), set(list_public_names())
    gone = [line for line in listed - present if not any(serves(each, line) for each in present)]
    assert sorted(gone) == [], f"these are gone or have changed; {HINT}"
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
