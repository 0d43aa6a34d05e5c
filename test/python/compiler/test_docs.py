"""The documentation matches the project."""

from importlib import import_module

import pytest

from harness import ROOT
from harness.manual import Reader, anchors_of, examples_of, links_of

MANUAL = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]

needs_sources = pytest.mark.skipif(
    not (ROOT / "CMakeLists.txt").exists(), reason="a bundle has no sources"
)


def test_reference_is_current():
    reference_docs = pytest.importorskip("scripts.reference_docs", reason="a bundle has no sources")
    if not reference_docs.TABLEGEN.exists():
        pytest.skip("mlir-tblgen is not installed")
    written = {path.name: path.read_text() for path in reference_docs.REFERENCE.iterdir()}
    rendered = reference_docs.render()
    stale = [name for name in written | rendered if written.get(name) != rendered.get(name)]
    assert not stale, "run `make docs`"


@needs_sources
def test_links_lead_to_files_and_headings():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("test/*/README.md")]
    links = [
        (page, page.parent / (file or page.name), anchor)
        for page in pages
        for file, anchor in links_of(page)
    ]
    assert links
    assert not [
        f"{page.relative_to(ROOT)}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]


def readings():
    """Each page without its GPU examples, and up to the last of them."""
    for page in MANUAL:
        examples = examples_of(page)
        if anywhere := [each for each in examples if not each.needs_gpu]:
            yield pytest.param(anywhere, id=page.stem, marks=needs_sources)
        if last := max((each.line for each in examples if each.needs_gpu), default=0):
            examples = [e for e in examples if e.line <= last and "excerpt" not in e.note]
            yield pytest.param(examples, id=f"{page.stem}-cuda", marks=pytest.mark.gpu)


@pytest.mark.slow
@pytest.mark.parametrize("examples", list(readings()))
def test_examples_run_as_written(examples, tmp_path, monkeypatch):
    if any("import jax" in each.text for each in examples):
        import_module("jax_support")
    monkeypatch.chdir(tmp_path)
    reader = Reader()
    for example in examples:
        print(f"{example.page.name}:{example.line}")
        reader.follow(example)
