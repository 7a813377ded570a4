"""Where each parameter of ours lies in a family's tensors. Import and export both go by this."""

import dataclasses
import re

import numpy as np

from tformer.config.model import ModelConfig
from tformer.interop.family import Family, Values
from tformer.models.parameters import parameter_shapes


@dataclasses.dataclass(frozen=True)
class Piece:
    """One layer's share of a parameter: their tensor, perhaps transposed, at `place`.

    `order` is of our features, on `axis`. A `scale` multiplies ours to give theirs.
    """

    name: str
    shape: tuple[int, ...]
    place: tuple
    transposed: bool
    scale: float
    order: np.ndarray | None
    axis: int

    def ours(self, their: np.ndarray) -> np.ndarray:
        """Of their whole tensor."""
        part = (their.T if self.transposed else their)[self.place]
        part = part if self.scale == 1 else part.astype(np.float32) / self.scale
        return part if self.order is None else part.take(np.argsort(self.order), self.axis)

    def put(self, ours: np.ndarray, their: np.ndarray) -> None:
        """Writes it into their whole tensor."""
        part = self.scale * (ours if self.order is None else ours.take(self.order, self.axis))
        (their.T if self.transposed else their)[self.place] = part


def pieces(family: Family, config: ModelConfig, keys: Values) -> dict[str, list[Piece]]:
    """By path: a piece for each block, or a single one."""
    assert config.vocab_size
    shapes, found = parameter_shapes(config, config.vocab_size), {}
    names = {path: _name(family, config, path) for path in shapes}
    # Reordering the features of every vector between the layers changes no logit.
    order = np.argsort(np.arange(config.d_model) % 2, kind="stable")
    for path, whole in shapes.items():
        is_stacked, name = "/blocks/" in path, names[path]
        shape, place, scale = whole[is_stacked:], tuple[object, ...]((...,)), 1.0
        if family.fused and list(names.values()).count(name) > 1:
            parts = family.fused(config)
            own = parts[("query", "key", "value").index(path.split("/")[-2])]
            shape, place = (*shape[:-1], sum(map(len, parts))), (..., own)
        elif path.endswith("positions/table") and config.positions == "learned":
            unused, scale = family.unused_positions(keys), config.input_scale
            shape, place = (unused + shape[0], shape[1]), (slice(unused, None),)
        elif name in family.optional_rows:
            shape, place = (1, *shape), (0,)
        transposed, axis = family.transposed and path.endswith("kernel"), _feature_axis(path)
        how = transposed, scale, order if family.sines_first and axis else None, axis
        found[path] = [
            Piece(name.format(index), shape[::-1] if transposed else shape, place, *how)
            for index in range(whole[0] if is_stacked else 1)
        ]
    return found


def _name(family: Family, config: ModelConfig, path: str) -> str:
    gated = path.replace("/expand/", "/gated_expand/")
    renamed = config.feed_forward == "gated" and gated.rpartition("/")[0] in family.names
    return family.name_of(gated if renamed else path)


def _feature_axis(path: str) -> int:
    """Which axis is `d_model` wide, from the end, or 0 for none."""
    if re.search("(query|key|value|expand)/", path):
        return -2 if path.endswith("kernel") else 0
    return 0 if path == "embedding/bias" else -1
