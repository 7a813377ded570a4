"""Where each parameter of ours lies in a family's tensors. Import and export both go by this."""

import dataclasses
import re

import numpy as np

from tformer.config.model import ModelConfig
from tformer.interop.family import Family, Values
from tformer.models.parameters import parameter_shapes, stacked_layers


@dataclasses.dataclass(frozen=True)
class Piece:
    """Our parameter at `index`, a block's or an expert's: their tensor, at `place` once transposed.

    `order` is of our features, on `axis`. Theirs is ours times `scale`, less `offset`.
    """

    name: str
    index: tuple[int, ...]
    shape: tuple[int, ...]
    place: tuple
    transposed: bool
    scale: float
    offset: float
    order: np.ndarray | None
    axis: int

    def ours(self, their: np.ndarray) -> np.ndarray:
        """Of their whole tensor."""
        part = (their.T if self.transposed else their)[self.place]
        if self.offset or self.scale != 1:
            part = (part.astype(np.float32) + self.offset) / self.scale
        return part if self.order is None else part.take(np.argsort(self.order), self.axis)

    def put(self, ours: np.ndarray, their: np.ndarray) -> None:
        """Writes it into their whole tensor."""
        part = self.scale * (ours if self.order is None else ours.take(self.order, self.axis))
        (their.T if self.transposed else their)[self.place] = part - self.offset


def pieces(family: Family, config: ModelConfig, keys: Values) -> dict[str, list[Piece]]:
    """By path: a piece for each block or each of its experts, or a single one."""
    assert config.vocab_size
    shapes, found = parameter_shapes(config, config.vocab_size), {}
    stacked = {path: (path, [0]) for path in shapes} | stacked_layers(config)
    names = {
        path: _name(family, config.block_config(layers[0]), plain)
        for path, (plain, layers) in stacked.items()
    }
    # Reordering the features of every vector between the layers changes no logit.
    order = np.argsort(np.arange(config.d_model) % 2, kind="stable")
    for path, whole in shapes.items():
        name, (_, layers) = names[path], stacked[path]
        leading = name.count("{}")
        shape, place, scale = whole[leading:], tuple[object, ...]((...,)), 1.0
        if family.fused and list(names.values()).count(name) > 1:
            parts = family.fused(config)
            own = parts[("query", "key", "value").index(path.split("/")[-2])]
            shape, place = (*shape[:-1], sum(map(len, parts))), (..., own)
        elif path.endswith("positions/table") and config.positions == "learned":
            unused, scale = family.unused_positions(keys), config.input_scale
            shape, place = (unused + shape[0], shape[1]), (slice(unused, None),)
        elif name in family.optional_rows:
            shape, place = (1, *shape), (0,)
        is_linear = family.transposed or path == "classifier/kernel"
        transposed, axis = is_linear and path.endswith("kernel"), _feature_axis(path)
        offset = family.scale_offset * path.endswith("/scale")
        how = transposed, scale, offset, order if family.sines_first and axis else None, axis
        found[path] = [
            Piece(
                _numbered(name, layers, index),
                index,
                shape[::-1] if transposed else shape,
                place,
                *how,
            )
            for index in np.ndindex(whole[:leading])
        ]
    return found


def _name(family: Family, block: ModelConfig, path: str) -> str:
    own = path.replace("/feed_forward/", f"/feed_forward/{block.feed_forward}_")
    return family.name_of(own if own.rpartition("/")[0] in family.names else path)


def _numbered(name: str, layers: list[int], index: tuple[int, ...]) -> str:
    return name.format(layers[index[0]], *index[1:]) if index else name


def _feature_axis(path: str) -> int:
    """Which axis is `d_model` wide, from the end, or 0 for none."""
    if re.search("(query|key|value|expand)/", path):
        return -2 if path.endswith("kernel") else 0
    return 0 if path == "embedding/bias" else -1
