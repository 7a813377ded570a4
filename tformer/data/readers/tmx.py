"""Examples from a translation memory in TMX, read as a stream. Its languages are its columns."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from xml.etree import ElementTree

from xopen import xopen

from tformer.data.readers.columns import Columns, Example
from tformer.data.readers.records import examples_of
from tformer.errors import InputError

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
# These hold the original's markup, and no text. Paired markup, as for bold, may lie within a word.
# Any other stands for something between two words, such as a line break, a tab or a picture.
_MARKUP = {"bpt": "", "ept": "", "it": "", "ph": "\0", "ut": "\0"}
_BETWEEN_WORDS = re.compile(r"(?<=[^\s\0(\[“‘«])\0+(?=[\"'(\[“‘„«¿¡]*\w)")


def read_tmx(path: Path, columns: Columns, chosen: list[str]) -> Iterator[Example]:
    """The examples of a TMX file, with a column for each language.

    `en` finds `en-GB` too. With no columns named, the source language comes first.
    """
    if columns.numbered:
        return examples_of(enumerate(_units(path), 1), columns, path, chosen, "unit")
    return _by_language(path, columns.names)


def _by_language(path: Path, names: Sequence[str]) -> Iterator[Example]:
    def text(texts: dict[str, str], name: str) -> str:
        found = [name] if name in texts else [x for x in texts if _is_within(x, name)]
        if len(found) > 1:
            raise InputError(f"{path} has {name!r} as {' and '.join(found)}: name one of them")
        return texts[found[0]] if found else ""

    wanted, seen = list(map(_spelt, names)), set[str]()
    for texts in _units(path):
        seen.update(texts)
        if any(example := tuple(text(texts, name) for name in wanted)):
            yield example
    if absent := [name for name in wanted if not any(_is_within(x, name) for x in seen)]:
        raise InputError(f"{path} has no language {absent[0]!r}, only {', '.join(sorted(seen))}")


def _units(path: Path) -> Iterator[dict[str, str]]:
    """Each translation unit's texts by language, with the source language first."""
    source = ""
    for element in _elements(path):
        if _tag(element) == "header":
            source = _spelt(element.get("srclang", ""))
            continue
        texts = {
            _spelt(variant.get(_LANGUAGE) or variant.get("lang", "")): _text(segment)
            for variant in element.iterfind("{*}tuv")
            for segment in variant.iterfind("{*}seg")
        }
        order = sorted(texts, key=lambda x: (x != source, not _is_within(x, source.split("-")[0])))
        yield {language: texts[language] for language in order}


def _is_within(language: str, name: str) -> bool:
    """Whether `language` is `name` or a variant of it, as en-gb is of en."""
    return f"{language}-".startswith(f"{name}-")


def _elements(path: Path) -> Iterator[ElementTree.Element]:
    """The header and each translation unit, which is dropped once it has been read."""
    try:
        with xopen(path, "rb", threads=0) as file:
            body = ElementTree.Element("body")
            for event, element in ElementTree.iterparse(file, ("start", "end")):
                if event == "start" and _tag(element) == "body":
                    body = element
                elif event == "end" and _tag(element) in ("header", "tu"):
                    yield element
                    body.clear()
    except Exception as error:  # The parser and each decompressor have classes of their own.
        raise InputError(f"cannot read {path} as TMX: {error}") from None


def _text(segment: ElementTree.Element) -> str:
    for element in segment.iter():
        if _tag(element) in _MARKUP:
            element.text, element[:] = _MARKUP[_tag(element)], []
    return _BETWEEN_WORDS.sub(" ", "".join(segment.itertext())).replace("\0", "")


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _spelt(language: str) -> str:
    return language.strip().casefold().replace("_", "-")
