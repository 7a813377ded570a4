"""A model's parameters by path, and the shapes that a config gives them."""

import dataclasses
import difflib
import functools
import itertools
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any

import jax

from tformer.config.model import ModelConfig
from tformer.errors import ConfigError
from tformer.layers.linear import Params
from tformer.models.pattern import init_blocks, layers_by_path
from tformer.models.transformer import init_model


@functools.lru_cache(maxsize=16)
def abstract_parameters(config: ModelConfig) -> Params:
    """What `init_model` returns, with shapes and dtypes in place of arrays. Do not change it."""
    return jax.eval_shape(lambda: init_model(jax.random.key(0), config))


@functools.lru_cache(maxsize=16)
def parameter_shapes(config: ModelConfig, vocab_size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter of `init_model`, by its path."""
    shapes = abstract_parameters(dataclasses.replace(config, vocab_size=vocab_size))
    return {path: leaf.shape for path, leaf in by_path(shapes).items()}


@functools.lru_cache(maxsize=16)
def block_shapes(
    config: ModelConfig, depth: int, cross_attention: bool
) -> dict[str, tuple[int, ...]]:
    """The shape of each parameter in the `blocks` of `init_stack`, by its path."""
    keys = jax.eval_shape(lambda: jax.random.split(jax.random.key(0), depth))
    shapes = jax.eval_shape(lambda keys: init_blocks(keys, config, cross_attention), keys)
    return {path: leaf.shape for path, leaf in by_path(shapes).items()}


def stacked_layers(config: ModelConfig) -> dict[str, tuple[str, list[int]]]:
    """Maps the path of each block parameter to that path without its kind, and to its layers."""
    paths, found = parameter_shapes(config, config.vocab_size or 1), dict[str, Any]()
    for stack in ("encoder", "decoder"):
        depth, cross = (
            getattr(config, f"{stack}_layers"),
            stack == "decoder" and config.is_encoder_decoder,
        )
        for parts, layers in layers_by_path(config, depth, cross).items():
            start, plain = (f"{stack}/blocks/{'/'.join(each)}/" for each in (parts, parts[:1]))
            own = (path for path in paths if path.startswith(start))
            found |= {path: (plain + path.removeprefix(start), layers) for path in own}
    return found


def by_path(params: Params) -> dict[str, Any]:
    """Each array under a name such as "decoder/blocks/feed_forward/expand/kernel"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def fits(path: str, pattern: str) -> bool:
    """Whether the pattern, with its wildcards, is the path or a start of it."""
    return fnmatchcase(f"{path}/", f"{pattern.strip('/')}/*")


def fitting(paths: Collection[str], pattern: str, refusal: str) -> list[str]:
    """The paths that the pattern fits. If there are none, the refusal names the nearest."""
    if found := [path for path in paths if fits(path, pattern)]:
        return found
    known = set[str]()
    for parts in (path.split("/") for path in paths):
        for start, end in itertools.combinations(range(len(parts) + 1), 2):
            known.add("/".join(["*"] * bool(start) + parts[start:end]))
    [nearest] = difflib.get_close_matches(pattern, known, n=1, cutoff=0)
    raise ConfigError(f"{refusal}: did you mean {nearest}?")


def added_parameters(trained: ModelConfig, config: ModelConfig) -> list[str]:
    """The paths that `config` adds to a trained model's. It is refused if it changes any of those.

    A classifier's head does not count.
    """
    old, new = (
        parameter_shapes(dataclasses.replace(each, labels=()), each.vocab_size or 1)
        for each in (trained, config)
    )
    for path, shape in old.items():
        if new.get(path) != shape:
            names = (x.name for x in dataclasses.fields(config) if x.metadata.get("doc"))
            changed = [f"model.{x}" for x in names if getattr(trained, x) != getattr(config, x)]
            raise ConfigError(
                f"the trained weights do not fit this {' and '.join(changed) or 'set of options'}: "
                f"{path} is {shape}, and would be {new.get(path, 'dropped')}"
            )
    return [path for path in new if path not in old]


def count_parameters(tree: Any) -> int:
    """How many numbers a tree holds. Its shapes are enough."""
    return sum(leaf.size for leaf in jax.tree.leaves(tree))
