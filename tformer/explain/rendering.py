"""Joins a model's numbers and the files in `page/` into one HTML file that needs no network."""

import base64
import dataclasses
import os
from pathlib import Path
from typing import Any

import jax
import numpy as np

from tformer.data.writing import check_replaceable, write_atomically
from tformer.errors import InputError
from tformer.explain.inline import inline_frame

# A pattern that tells an attention page of any version from a file of the user's.
PAGE_MARK = r'<script type="application/json" id="data">.*</script>\n<script>\n"use strict";'

_TOY_VECTORS = [[1.0, 0.2], [0.2, 1.4], [-0.9, 0.7]]
_TOY_MATRICES = {
    "Q": [[0.6, -0.8], [0.3, 1.0]],
    "K": [[1.0, 0.3], [-0.4, 1.0]],
    "V": [[1.2, -0.6], [0.1, 1.0]],
}


@dataclasses.dataclass(frozen=True)
class Page:
    """An attention page, as self-contained HTML. A notebook shows it inline."""

    html: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike) -> None:
        """Writes the file, whole or not at all. It replaces no file but another such page."""
        check_replaceable(path := Path(path).expanduser(), PAGE_MARK)
        with write_atomically(path) as file:
            file.write(self.html)

    def _repr_html_(self) -> str:
        return inline_frame("Attention", self.html)


def model_page(numbers: dict[str, Any], **texts: Any) -> Page:
    """The attention page of a model. `texts` are further variables of `page/model.html`."""
    return _render("model.html", data=jax.tree.map(_packed, numbers), **texts)


def toy_page(text: str) -> Page:
    """A page that needs no model: three made-up vectors, named after the first words of `text`."""
    if any("\ud800" <= letter <= "\udfff" for letter in text):
        raise InputError("a text must be a str, without lone surrogates")
    words = [*text.split(), *(f"word {number}" for number in range(len(text.split()) + 1, 4))][:3]
    data = {"words": words, "vectors": _TOY_VECTORS, "matrices": _TOY_MATRICES}
    return _render("toy.html", data=data, text=text)


def _render(template: str, **values: Any) -> Page:
    """Fills a template. Jinja escapes each text, also in JSON; the scripts set only text nodes."""
    import jinja2  # Here, because every command that opens a model imports this module.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tformer.explain", "page"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return Page(environment.get_template(template).render(values))


def _packed(leaf: Any) -> Any:
    """An array as its shape and its float32 bytes in base64. Any other leaf stays as it is."""
    if not isinstance(leaf, np.ndarray | jax.Array):
        return leaf
    return {
        "shape": leaf.shape,
        "float32": base64.b64encode(np.asarray(leaf, "<f4").tobytes()).decode(),
    }
