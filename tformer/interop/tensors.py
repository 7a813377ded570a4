"""Reads the safetensors files of a folder, sharded or not."""

import functools
from pathlib import Path

import numpy as np
import safetensors

from tformer.errors import InputError
from tformer.interop.fetching import weight_files

_FLOATS = ("F64", "F32", "F16", "BF16")
_ROWS_AT_ONCE = 2048

_open = functools.partial(safetensors.safe_open, framework="numpy")


class Tensors:
    """The tensors in a folder's safetensors files, by name.

    A file is memory-mapped for one read at a time, or its pages would double the memory in use.
    """

    def __init__(self, folder: Path) -> None:
        if not (files := weight_files(folder)):
            raise InputError(
                "there is no model.safetensors, and pickled weights are never opened, because they "
                "can run code. If it has some that you trust, convert them with transformers: "
                "the model's class's from_pretrained(OLD).save_pretrained(NEW), and its tokenizer's"
            )
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._origins: dict[str, tuple[Path, str]] = {}
        for path in files:
            try:
                with _open(path) as file:
                    for name in list(file.keys()):
                        self.shapes[name] = tuple(file.get_slice(name).get_shape())
                        self._origins[name] = path, file.get_slice(name).get_dtype()
            except (safetensors.SafetensorError, OSError) as error:
                raise InputError(f"{path.name} is missing or damaged: {error}") from None

    def read(self, name: str, rows: slice | None = None) -> np.ndarray:
        """A tensor, or some of its `rows`, in the dtype in which it is stored."""
        path, dtype = self._origins[name]
        if dtype not in _FLOATS:
            raise InputError(f"the tensor {name} is {dtype}: quantized weights are not supported")
        with _open(path) as file:
            return file.get_tensor(name) if rows is None else file.get_slice(name)[rows]

    def read_as(self, name: str, dtype: np.dtype) -> np.ndarray:
        """A tensor that the caller will cast to `dtype`.

        A large float32 one is narrowed here, in chunks, so that it is never whole in the wider
        dtype. Any other keeps its stored dtype.
        """
        is_narrowed = self._origins[name][1] == "F32" and dtype.itemsize < 4
        if len(parts := self._parts(name)) < 2 or not is_narrowed:
            return self.read(name)
        array = np.empty(self.shapes[name], dtype)
        for rows in parts:
            array[rows] = self.read(name, rows)
        return array

    def are_equal(self, first: str, second: str) -> bool:
        """Whether two tensors are equal. They are compared in chunks, to save memory."""
        return self.shapes[first] == self.shapes[second] and all(
            np.array_equal(self.read(first, rows), self.read(second, rows))
            for rows in self._parts(first)
        )

    def _parts(self, name: str) -> list[slice]:
        count = (*self.shapes[name], 0)[0]
        return [slice(at, min(count, at + _ROWS_AT_ONCE)) for at in range(0, count, _ROWS_AT_ONCE)]
