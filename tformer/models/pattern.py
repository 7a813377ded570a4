"""Where the parameters of each block lie in a stack, whose blocks `model.pattern` may vary.

A part of a block, such as `feed_forward`, is one tree with a leading [layers] axis. Where its
shapes differ between blocks, each kind has such a tree of its own, as `feed_forward/gated`.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array

from tformer.config.model import ModelConfig
from tformer.layers.block import init_block
from tformer.layers.linear import Params

Path = tuple[str, ...]  # A part, and then its kind if it has several.
Period = tuple[tuple[Path, ...], ...]  # The paths of each block in one period of the pattern.

_SLOTS = {"self_attention": "mixer", "cross_attention": "attention", "variant": "block"}


def init_blocks(keys: Array, config: ModelConfig, cross_attention: bool) -> Params:
    """The parameters of one block for each key."""
    configs, period = config.block_configs, _period(config, cross_attention)
    pieces, layers = (collections.defaultdict[Path, list](list) for _ in range(2))
    for first, (block_config, paths) in enumerate(zip(configs[: len(keys)], period, strict=False)):
        init = functools.partial(init_block, config=block_config, cross_attention=cross_attention)
        made = jax.vmap(init)(keys[first :: len(period)])
        for path in paths:
            pieces[path].append(made[path[0]])
            layers[path] += range(first, len(keys), len(period))
    blocks: Params = {}
    for path, trees in pieces.items():
        order = np.argsort(layers[path])
        tree = jax.tree.map(lambda *each, order=order: jnp.concatenate(each)[order], *trees)
        parent = blocks.setdefault(path[0], {}) if path[1:] else blocks
        parent[path[-1]] = tree if trees[1:] else trees[0]
    return blocks


@struct.dataclass
class BlockParams:
    """The parameters of consecutive blocks that start a period, as a pytree that can be scanned."""

    trees: dict[Path, Params]
    period: Period = struct.field(pytree_node=False)

    @staticmethod
    def of(blocks: Params, config: ModelConfig) -> "BlockParams":
        """Wraps the `blocks` of a stack's parameters."""
        if not config.pattern:
            trees: dict[Path, Params] = {(part,): tree for part, tree in blocks.items()}
            return BlockParams(trees, (tuple(trees),))
        period = _period(config, "cross_attention" in blocks)
        paths = {path for paths in period for path in paths}
        found = {p: functools.reduce(lambda tree, key: tree.get(key, {}), p, blocks) for p in paths}
        return BlockParams(found, period)

    @property
    def depth(self) -> int:
        """How many blocks there are: up to the last that has any parameter."""

        def end(path: Path, count: int) -> int:
            users = self._users(path)
            periods, rest = divmod(count - 1, len(users))
            return periods * len(self.period) + users[rest] + 1

        counts = {
            (path, len(x)) for path, tree in self.trees.items() for x in jax.tree.leaves(tree)
        }
        return max((end(path, count) for path, count in counts if count), default=0)

    def unstack(self, unstack_array: Callable[[Array], Sequence] = jnp.unstack) -> list[Params]:
        """Each block's own parameters."""
        # The gradient of `unstack` is one concatenation; that of indexing is a padded copy a layer.
        depth, parts = self.depth, {}
        for path, tree in self.trees.items() if depth else ():
            leaves, structure = jax.tree.flatten(tree)
            layers = zip(*map(unstack_array, leaves), strict=True)
            parts[path] = iter([jax.tree.unflatten(structure, each) for each in layers])
        paths = itertools.islice(itertools.cycle(self.period), depth)
        return [{path[0]: next(parts[path], {}) for path in own} for own in paths]

    def split_periods(self) -> tuple["BlockParams", "BlockParams"]:
        """The whole periods, along the leading axis, and the blocks that are left after them.

        A part that one block of the period uses keeps its shape: XLA would copy it to add an axis.
        """
        count, whole, rest = self.depth // len(self.period), {}, {}
        for path, tree in self.trees.items():
            shape: tuple[int, ...] = count, len(self._users(path))
            end, shape = math.prod(shape), shape if shape[1] > 1 else shape[:1]
            whole[path] = jax.tree.map(
                lambda x, s=shape, e=end: x[:e].reshape(s + x.shape[1:]), tree
            )
            rest[path] = jax.tree.map(lambda x, e=end: x[e:], tree)
        return dataclasses.replace(self, trees=whole), dataclasses.replace(self, trees=rest)

    def of_period(self) -> list[Params]:
        """`unstack` for one of the whole periods that `split_periods` gave."""
        trees = {
            path: tree if len(self._users(path)) > 1 else jax.tree.map(lambda x: x[None], tree)
            for path, tree in self.trees.items()
        }
        return dataclasses.replace(self, trees=trees).unstack()

    def _users(self, path: Path) -> list[int]:
        return [index for index, paths in enumerate(self.period) if path in paths]


def layers_by_path(config: ModelConfig, depth: int, cross_attention: bool) -> dict[Path, list[int]]:
    """For each part's tree, the indices of the blocks that lie along its leading axis."""
    period, layers = _period(config, cross_attention), collections.defaultdict[Path, list](list)
    for layer in range(depth):
        for path in period[layer % len(period)]:
            layers[path].append(layer)
    return layers


@functools.lru_cache(maxsize=64)
def _period(config: ModelConfig, cross_attention: bool) -> Period:
    """The paths of each block's parts, over one period of the pattern.

    A kind has its layer's name, and where that is not enough, the index of its first block.
    """
    configs = config.block_configs
    init = functools.partial(init_block, cross_attention=cross_attention)
    shapes = [jax.eval_shape(lambda c=each: init(jax.random.key(0), c)) for each in configs]

    def path(part: str, index: int) -> Path:
        found = [each.get(part) for each in shapes]
        firsts = {found.index(each) for each in found}
        if len(firsts) == 1:
            return (part,)
        slot = "norm" if part.endswith("_norm") else _SLOTS.get(part, part)
        names = {first: getattr(configs[first], slot) for first in firsts}
        name = names[first := found.index(found[index])]
        return part, name if [*names.values()].count(name) == 1 else f"{name}_{first}"

    return tuple(tuple(path(part, index) for part in own) for index, own in enumerate(shapes))
