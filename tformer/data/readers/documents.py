"""Running text, cut into documents that are small enough to tokenize."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tformer.data.readers.files import read_text

_MOST_CHARACTERS = 2**18  # Tokenizing takes some hundred bytes of memory for each.


def read_documents(path: Path, encoding: str) -> Iterator[str]:
    """A text file of any size, as documents. Every line ends in LF, the last one too."""

    def blocks() -> Iterator[str]:
        last = "\n"
        for block in read_text(path, encoding, corpus=True):
            last = block[-1:] or last
            yield block
        yield "" if last == "\n" else "\n"

    return in_parts(blocks())


def in_parts(blocks: Iterable[str]) -> Iterator[str]:
    """Joins blocks of text, and cuts the whole into parts of at most `_MOST_CHARACTERS`.

    A cut falls after a line if possible, or else after a word.
    """
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > _MOST_CHARACTERS:
            within = start + _MOST_CHARACTERS // 2, start + _MOST_CHARACTERS
            end = text.rfind("\n", *within) + 1 or text.rfind(" ", *within) + 1 or within[1]
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text
