"""Running text, cut into documents that are small enough to tokenize."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from tformer.data.files import read_text

_MOST_CHARACTERS = 2**18  # Tokenizing takes some hundred bytes of memory for each.


def read_documents(path: Path, encoding: str) -> Iterator[str]:
    """A file of any size. Every line ends in LF, the last too, however the file was saved."""

    def blocks() -> Iterator[str]:
        last = "\n"
        for block in read_text(path, encoding, corpus=True):
            last = block[-1:] or last
            yield block
        yield "" if last == "\n" else "\n"

    return in_parts(blocks())


def in_parts(blocks: Iterable[str]) -> Iterator[str]:
    """The joined blocks, cut where they grow too long: after a line if possible, else a word."""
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
