"""Turns text files into a file of tokens for `te-run --data`.

Each file is one document. The result has the header of llm.c, and tokens of 16 bits if the
vocabulary allows that, or else of 32.
"""

import argparse
import array
import struct
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO

Encode = Callable[[str], Sequence[int]]
# A magic number, a version and the number of tokens, in 256 words.
HEADER = struct.Struct("<3I1012x")


def load_tokenizer(name: str | None) -> tuple[Encode, int]:
    """Returns how to encode a document, and the size of the vocabulary."""
    if name is None:
        return lambda text: list(text.encode()), 256
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # For a folder that has only a model, transformers makes up a tokenizer without a vocabulary.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name} has no tokenizer")

    def encode(text: str) -> list[int]:
        tokens: list[int] = tokenizer.encode(text, verbose=False)
        end = tokenizer.eos_token_id
        return tokens if end is None or tokens[-1:] == [end] else [*tokens, end]

    return encode, len(tokenizer)


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8; convert it first ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path} has zero bytes, so it is not text in UTF-8; convert it first")
    return text


def write_tokens(file: BinaryIO, texts: Sequence[Path], encode: Encode, vocabulary: int) -> int:
    magic, version, code = (20240520, 1, "H") if vocabulary <= 2**16 else (20240801, 7, "I")
    count = 0
    file.seek(HEADER.size)
    for path in texts:
        if text := read_text(path):
            tokens = array.array(code, encode(text))
            file.write(tokens)
            count += len(tokens)
    if not 0 < count < 2**32:
        raise ValueError(f"the text has {count} tokens, but a file holds from 1 to {2**32 - 1}")
    file.seek(0)
    file.write(HEADER.pack(magic, version, count))
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, metavar="TEXT", help="a file in UTF-8")
    parser.add_argument("-o", "--output", required=True, type=Path, help="the file of tokens")
    parser.add_argument(
        "--tokenizer", help="a model's folder or name (default: each byte is a token)"
    )
    arguments = parser.parse_args()
    output = arguments.output.resolve()
    try:
        if output in map(Path.resolve, arguments.texts):
            raise ValueError(f"{arguments.output} is one of the texts; choose another output")
        if not output.parent.is_dir() or (output.exists() and not output.is_file()):
            raise ValueError(f"{arguments.output} must be a file in a folder that exists")
        encode, vocabulary = load_tokenizer(arguments.tokenizer)
        # A failure leaves the old output as it was.
        with tempfile.TemporaryDirectory(dir=output.parent) as folder:
            partial = Path(folder, output.name)
            with partial.open("wb") as file:
                count = write_tokens(file, arguments.texts, encode, vocabulary)
            partial.replace(output)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    print(f"{arguments.output}: {count} tokens, from a vocabulary of {vocabulary}")


if __name__ == "__main__":
    main()
