"""A stack's input: token ids or vectors, with the segments and positions that go with them."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from tformer.config.model import ModelConfig


@struct.dataclass
class Tokens:
    """What a stack reads: ids or vectors, with their segment ids, positions and token types.

    Segment id 0 is padding, and without segment ids each row is one whole sequence. Positions count
    within each segment unless they are given. Where these tokens are a micro-batch, `count` is the
    number of real tokens in the whole batch. Without `types`, all tokens have type 0.
    """

    ids: Int[Array, "... length"] | Float[Array, "... length d_model"]
    segment_ids: Int[Array, "... length"] | None = None
    positions: Array | None = None
    count: Array | None = None
    types: Int[Array, "... length"] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The leading axes and the length."""
        are_ids = jnp.issubdtype(self.ids.dtype, jnp.integer)
        return self.ids.shape if are_ids else self.ids.shape[:-1]


def within_positions(config: ModelConfig, length: int) -> int:
    """`length`, or fewer if the model's table of positions is shorter."""
    return min(length, config.max_positions) if config.positions == "learned" else length
