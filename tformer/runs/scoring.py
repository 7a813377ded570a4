"""The log-probability that a model gives to each token of given translations."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from tformer.config.model import ModelConfig
from tformer.data.corpus import Pair
from tformer.data.packing import lay_out, pack
from tformer.data.tokenizer import Tokenizer
from tformer.layers.embedding import to_logits
from tformer.layers.linear import Params
from tformer.models.teacher_forcing import teacher_forced
from tformer.models.tokens import within_positions

EncodedPair = tuple[list[int], list[int]]

_MOST_TOKENS = 2048
_BATCH_TOKENS = 1024


def most_tokens(config: ModelConfig) -> int:
    """The longest side, with its end token, that can be scored."""
    return within_positions(config, _MOST_TOKENS)


def encode_pairs(tokenizer: Tokenizer, pairs: Sequence[Pair]) -> list[EncodedPair]:
    """Each side as in training: its ids, then the end token."""
    texts = [text for pair in pairs for text in pair]
    ids = [[*each, tokenizer.end_id] for each in tokenizer.encode_batch(texts)]
    return list(zip(ids[::2], ids[1::2], strict=True))


def token_log_probs(
    params: Params, config: ModelConfig, start_id: int, pairs: Sequence[EncodedPair]
) -> list[np.ndarray]:
    """For each pair, one value for each target token. All batches of a call have one shape."""
    lengths = np.array([[len(source), len(target)] for source, target in pairs]).reshape(-1, 2)
    length = max(64, 1 << (int(lengths.max(initial=1)) - 1).bit_length())
    rows, size = pack(lengths, (length, length)), max(1, _BATCH_TOKENS // length)
    found = {}
    for start in range(0, len(rows), size):
        chosen = rows[start : start + size]
        batch = lay_out(([pairs[index] for index in row] for row in chosen), size, (length, length))
        log_probs = np.asarray(_log_probs(params, config, start_id, batch))
        for row, members in enumerate(chosen):
            for segment, index in enumerate(members, 1):
                found[index] = log_probs[row, batch["target_segment_ids"][row] == segment]
    return [found[index] for index in range(len(pairs))]


@functools.partial(jax.jit, static_argnames=("config", "start_id"))
def _log_probs(
    params: Params, config: ModelConfig, start_id: int, batch: Mapping[str, Array]
) -> Float[Array, "rows length"]:
    x = teacher_forced(params, config, batch, start_id, jnp.float32, "plain")
    log_probs = jax.nn.log_softmax(to_logits(params["embedding"], x))
    return jnp.take_along_axis(log_probs, batch["target"][..., None], axis=-1)[..., 0]
