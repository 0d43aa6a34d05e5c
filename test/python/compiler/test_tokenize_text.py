"""examples/tokenize_text.py, whose files te-run must read."""

import runpy
import sys

import numpy as np
import pytest

from harness import EXAMPLES, run

TEXT = "Größer als gedacht.\nUnd kleiner.\n"


@pytest.fixture
def tokenize(tmp_path, monkeypatch):
    def call(*arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["tokenize_text.py", "-o", "out.bin", *arguments])
        runpy.run_path(str(EXAMPLES / "tokenize_text.py"), run_name="__main__")
        return (tmp_path / "out.bin").read_bytes()

    return call


def test_bytes_train_the_model_of_the_demo(tmp_path, tokenize):
    (tmp_path / "plain.txt").write_text(TEXT, "utf-8")
    (tmp_path / "windows.txt").write_text(TEXT, "utf-8-sig", newline="\r\n")
    tokens = np.frombuffer(tokenize("plain.txt", "windows.txt"), np.uint16, offset=1024)
    assert tokens.tolist() == list(2 * TEXT.encode())
    flags = ("--whole-model", "--seq=32", "--device=cpu", "--data", tmp_path / "out.bin")
    assert "step 1: loss" in run("te-run", EXAMPLES / "byte-llama.json", *flags).stdout


@pytest.mark.parametrize(
    ("size", "magic", "dtype"), [(2**16, 20240520, np.uint16), (2**16 + 1, 20240801, np.uint32)]
)
def test_a_tokenizer_ends_each_document(tmp_path, tokenize, size, magic, dtype):
    tokenizers, transformers = map(pytest.importorskip, ("tokenizers", "transformers"))
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0")
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "a.txt").write_text(f"w5 w{size - 1}")
    written = tokenize("a.txt", "a.txt", "--tokenizer=model")
    assert np.frombuffer(written, np.int32, 3)[::2].tolist() == [magic, 6]
    assert np.frombuffer(written, dtype, offset=1024).tolist() == 2 * [5, size - 1, 0]


@pytest.mark.parametrize(
    ("contents", "name", "message"),
    [
        (TEXT.encode("latin-1"), "a.txt", "is not text in UTF-8"),
        ("text".encode("utf-16-le"), "a.txt", "has zero bytes"),
        (b"", "a.txt", "has 0 tokens"),
        (b"", "missing.txt", "No such file"),
        (b"", "out.bin", "is one of the texts"),
    ],
    ids=["latin-1", "utf-16", "empty", "missing", "output"],
)
def test_a_failure_leaves_the_output(tmp_path, tokenize, contents, name, message):
    (tmp_path / "a.txt").write_bytes(contents)
    (tmp_path / "out.bin").write_text("kept")
    with pytest.raises(SystemExit, match=message):
        tokenize(name)
    assert (tmp_path / "out.bin").read_text() == "kept"
    assert len(list(tmp_path.iterdir())) == 2
