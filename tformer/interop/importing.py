"""Imports a Hugging Face folder as a `ModelConfig`, a tokenizer and parameters."""

import dataclasses
import math
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import unflatten_dict
from jax.sharding import Mesh

from tformer.config.experiment import Experiment
from tformer.config.model import ModelConfig
from tformer.config.sections import DataConfig
from tformer.data.lengths import Lengths
from tformer.devices.sharding import with_shardings
from tformer.errors import InputError, TformerError, one_line
from tformer.interop.fetching import ADAPTER_FILE, family_of, read_json
from tformer.interop.generation import read_generation
from tformer.interop.layout import pieces
from tformer.interop.tensors import Tensors
from tformer.interop.vocabularies import read_tokenizer
from tformer.layers.linear import Params
from tformer.models.parameters import abstract_parameters, by_path

# An imported model's training data is unknown, so its output may be three times as long as its
# source, as translation toolkits commonly allow.
_LENGTH_RATIO = 3.0
_NAMING_TOKENS = (
    "tokenizer_class",
    *(f"{x}_token_id" for x in ("bos", "eos", "pad", "decoder_start")),
)


class Pretrained:
    """A Hugging Face model's folder. Opening it checks the config and the tensors' shapes.

    Missing and unknown tensors are refused by name. The parameters are loaded only by `read`.
    """

    def __init__(self, folder: Path) -> None:
        try:
            if (folder / ADAPTER_FILE).exists():
                raise InputError(
                    f"its {ADAPTER_FILE} asks for a peft adapter, which tformer does not read: "
                    "save what merge_and_unload() returns, or for the base model move that file"
                )
            self._family = family_of(given := read_json(folder / "config.json"))
            keys, config = self._family.with_defaults(given), self._family.read(given)
            self._tensors = Tensors(folder)
            self._stored = {self._family.bare(name): name for name in self._tensors.shapes}
            self.has_head = self._has_head(keys)
            self._config = config = self._as_stored(config, keys)
            self._pieces = pieces(self._family, config, keys)
            self._check_tensors()
            # As in `transformers`, the model's config stands in for a generation config.
            generation = read_json(folder / "generation_config.json") or given
            stated = {key: value for key, value in generation.items() if value is not None}
            ids = {key: keys[key] for key in keys if key in _NAMING_TOKENS}
            self.tokenizer = read_tokenizer(folder, config, ids | stated, self._family)
            decode, self.rules = read_generation(generation, config)
        except TformerError as error:
            raise InputError(f"cannot import {folder}: {error}") from None
        except (KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
            raise InputError(
                f"cannot import {folder}: a config is malformed: {one_line(error)}"
            ) from None
        self.model_type = self._family.model_type
        length = min(config.max_positions, 2**20)
        self.lengths = Lengths(source=length, sentences=None, ratio=_LENGTH_RATIO)
        self.experiment = Experiment(
            model=config,
            data=DataConfig(max_length=length, verbatim=True, prefix=_prefix(given, config)),
            decode=decode,
        )

    def read(self, mesh: Mesh, dtype: jnp.dtype | None = None) -> Params:
        """Loads the parameters onto `mesh`, in `dtype` or else float32.

        It reads one array at a time, and the largest first, while memory is emptiest.
        """
        shapes = abstract_parameters(self._config)
        wanted, params = by_path(with_shardings(shapes, mesh)), {}
        for path in sorted(wanted, key=lambda path: -math.prod(wanted[path].shape)):
            array = self._array(path, wanted[path].shape, dtype or np.dtype(np.float32))
            sharding = wanted[path].sharding
            params[path] = jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            del array
            params[path].block_until_ready()
        return unflatten_dict(params, sep="/")

    def _array(self, path: str, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """One parameter, assembled on the host from the tensors that hold its pieces."""
        array = np.zeros(shape, dtype)
        for piece in self._pieces[path]:
            for name in self._names(piece.name)[:1]:
                array[piece.index] = piece.ours(self._tensors.read_as(name, dtype))
        if not self.has_head and path.startswith("embedding/transform") and "bias" not in path:
            # A missing head starts as the identity, from which fine-tuning trains it.
            array[...] = np.eye(len(array), dtype=dtype) if array.ndim > 1 else 1
        return array

    def _names(self, name: str) -> list[str]:
        """The names under which the folder stores a tensor, those of its tied copies included."""
        family, names = self._family, [name, *self._family.copies.get(name, ())]
        if name == family.names["embedding/tokens"] and self._config.tie_embeddings:
            names.append(family.names["embedding/output"])
        return [self._stored[bare] for bare in map(family.bare, names) if bare in self._stored]

    def _as_stored(self, config: ModelConfig, keys: dict) -> ModelConfig:
        """The config, with `tie_embeddings` corrected by the tensors that the folder holds."""
        family = self._family
        self._config = dataclasses.replace(config, tie_embeddings=False)
        tables = [self._names(family.names[f"embedding/{x}"])[:1] for x in ("tokens", "output")]
        if config.tie_embeddings and all(tables):
            tied = self._tensors.are_equal(tables[0][0], tables[1][0])
            return dataclasses.replace(config, tie_embeddings=tied)
        lacks_output = not self.has_head or (config.labels and not tables[1])
        return dataclasses.replace(config, tie_embeddings=True) if lacks_output else config

    def _has_head(self, keys: dict) -> bool:
        """False for an encoder that was saved without its head for masked tokens."""
        head = self._family.head
        promised = re.search(self._family.with_head, str(keys.get("architectures")))
        return not head or bool(promised) or any(re.fullmatch(head, x) for x in self._stored)

    def _check_tensors(self) -> None:
        family, stored = self._family, self._tensors.shapes
        expected = {piece.name: piece.shape for each in self._pieces.values() for piece in each}
        faults, used = [], set()
        for name, shape in expected.items():
            used.update(names := self._names(name))
            is_new = not self.has_head and re.fullmatch(family.head, name)
            if not names and name not in family.optional_rows and not is_new:
                faults.append(f"the tensor {name} is missing")
            elif names and stored[names[0]] != shape:
                faults.append(f"the tensor {names[0]} has shape {stored[names[0]]}, not {shape}")
            unlike = (each for each in names[1:] if not self._tensors.are_equal(names[0], each))
            faults += [f"the tensor {each} must be a copy of {names[0]}" for each in unlike]
        extra = (
            x for x in stored if x not in used and not re.fullmatch(family.skipped, family.bare(x))
        )
        faults += [f"the tensor {name} is unknown" for name in extra]
        if faults:
            more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
            raise InputError("; ".join(faults[:5]) + more)


def _prefix(keys: dict, config: ModelConfig) -> str:
    """The text that an encoder-decoder's config puts before each source.

    Some configs hold a lone space here, which `transformers` ignores.
    """
    prefix = keys.get("prefix")
    return (
        prefix if config.is_encoder_decoder and isinstance(prefix, str) and prefix.strip() else ""
    )
