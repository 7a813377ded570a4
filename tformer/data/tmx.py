"""Examples from a translation memory in TMX, read as a stream. Its languages are its columns."""

from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from xopen import xopen

from tformer.data.columns import Columns, Example
from tformer.data.records import examples_of
from tformer.errors import InputError

_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang"
_FORMATTING = {"bpt", "ept", "it", "ph", "ut"}  # These hold the original's markup, and no text.


def read_tmx(path: Path, columns: Columns, chosen: list[str]) -> Iterator[Example]:
    """`en` finds `en-GB` too. With no columns named, the source language comes first."""
    return examples_of(enumerate(_units(path, columns), 1), columns, path, chosen, "unit")


def _units(path: Path, columns: Columns) -> Iterator[dict[str, str]]:
    wanted, source = [_spelt(name) for name in columns.names], ""
    for element in _elements(path):
        if _tag(element) == "header":
            source = _spelt(element.get("srclang", ""))
            continue
        texts = {
            _spelt(variant.get(_LANGUAGE) or variant.get("lang", "")): _text(segment)
            for variant in element.iterfind("{*}tuv")
            for segment in variant.iterfind("{*}seg")
        }
        for name, spelt in zip(columns.names, wanted, strict=True):
            found = [spelt] if spelt in texts else [x for x in texts if x.startswith(f"{spelt}-")]
            if len(found) > 1:
                raise InputError(f"{path} has {name!r} as {' and '.join(found)}: name one of them")
            if found:
                texts[name] = texts.pop(found[0])
        yield dict(sorted(texts.items(), key=lambda item: item[0] != source))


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
        if _tag(element) in _FORMATTING:
            element.text, element[:] = None, []
    return "".join(segment.itertext())


def _tag(element: ElementTree.Element) -> str:
    return element.tag.rpartition("}")[2]


def _spelt(language: str) -> str:
    return language.strip().casefold().replace("_", "-")
