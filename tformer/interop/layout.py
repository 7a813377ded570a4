"""Where each of tformer's parameters lies in a family's tensors, for import and export alike."""

import dataclasses
import re

import numpy as np

from tformer.config.model import ModelConfig
from tformer.interop.family import Family, Values
from tformer.models.parameters import parameter_shapes, stacked_layers


@dataclasses.dataclass(frozen=True)
class Piece:
    """One block's or expert's share of a parameter, and where a Hugging Face tensor holds it.

    `parameter[index]` corresponds to `tensor[region]`, after the tensor is transposed if
    `transposed`. `name` and `shape` are the whole tensor's. It stores the parameter times `scale`,
    less `offset`, with the features along `axis` permuted by `order`.
    """

    name: str
    index: tuple[int, ...]
    shape: tuple[int, ...]
    region: tuple
    transposed: bool
    scale: float
    offset: float
    order: np.ndarray | None
    axis: int

    def ours(self, their: np.ndarray) -> np.ndarray:
        """Extracts the piece from the whole Hugging Face tensor, in tformer's layout."""
        part = (their.T if self.transposed else their)[self.region]
        if self.offset or self.scale != 1:
            part = (part.astype(np.float32) + self.offset) / self.scale
        return part if self.order is None else part.take(np.argsort(self.order), self.axis)

    def put(self, ours: np.ndarray, their: np.ndarray) -> None:
        """Writes the piece, given in tformer's layout, into the whole Hugging Face tensor."""
        part = self.scale * (ours if self.order is None else ours.take(self.order, self.axis))
        (their.T if self.transposed else their)[self.region] = part - self.offset


def pieces(family: Family, config: ModelConfig, keys: Values) -> dict[str, list[Piece]]:
    """The pieces of each parameter, by its path: one per block or expert, or else just one."""
    assert config.vocab_size
    shapes, found = parameter_shapes(config, config.vocab_size), {}
    stacked = {path: (path, [0]) for path in shapes} | stacked_layers(config)
    names = {
        path: _name(family, config.block_config(layers[0]), plain)
        for path, (plain, layers) in stacked.items()
    }
    # For `sines_first`: permuting the residual stream's features everywhere changes no logit.
    order = np.argsort(np.arange(config.d_model) % 2, kind="stable")
    for path, whole in shapes.items():
        name, (_, layers) = names[path], stacked[path]
        leading = name.count("{}")
        shape, region, scale = whole[leading:], tuple[object, ...]((...,)), 1.0
        if family.fused and list(names.values()).count(name) > 1:
            parts = family.fused(config)
            own = parts[("query", "key", "value").index(path.split("/")[-2])]
            shape, region = (*shape[:-1], sum(map(len, parts))), (..., own)
        elif path.endswith("positions/table") and config.positions == "learned":
            unused, scale = family.unused_positions(keys), config.input_scale
            shape, region = (unused + shape[0], shape[1]), (slice(unused, None),)
        elif name in family.optional_rows:
            shape, region = (1, *shape), (0,)
        is_linear = family.transposed or path == "classifier/kernel"
        transposed, axis = is_linear and path.endswith("kernel"), _feature_axis(path)
        offset = family.scale_offset * path.endswith("/scale")
        how = transposed, scale, offset, order if family.sines_first and axis else None, axis
        found[path] = [
            Piece(
                _numbered(name, layers, index),
                index,
                shape[::-1] if transposed else shape,
                region,
                *how,
            )
            for index in np.ndindex(whole[:leading])
        ]
    return found


def _name(family: Family, block: ModelConfig, path: str) -> str:
    """The tensor's name for a parameter. An entry for the block's kind of feed-forward wins."""
    own = path.replace("/feed_forward/", f"/feed_forward/{block.feed_forward}_")
    return family.name_of(own if own.rpartition("/")[0] in family.names else path)


def _numbered(name: str, layers: list[int], index: tuple[int, ...]) -> str:
    return name.format(layers[index[0]], *index[1:]) if index else name


def _feature_axis(path: str) -> int:
    """The axis of a parameter that is `d_model` wide, counted from the end, or 0 for none."""
    if re.search("(query|key|value|expand)/", path):
        return -2 if path.endswith("kernel") else 0
    return 0 if path == "embedding/bias" else -1
