"""The documentation matches the project."""

import re

import pytest

from harness import ROOT


def test_reference_is_current():
    reference_docs = pytest.importorskip("scripts.reference_docs", reason="a bundle has no sources")
    if not reference_docs.TABLEGEN.exists():
        pytest.skip("mlir-tblgen is not installed")
    written = {path.name: path.read_text() for path in reference_docs.REFERENCE.iterdir()}
    rendered = reference_docs.render()
    stale = [name for name in written | rendered if written.get(name) != rendered.get(name)]
    assert not stale, "run `make docs`"


def test_relative_links_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("test/*/README.md")]
    broken = [
        f"{page.relative_to(ROOT)}: {target}"
        for page in pages
        for target in re.findall(r"\]\((?!\w+:)([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
        if not (page.parent / target).exists()
    ]
    assert pages
    assert not broken
