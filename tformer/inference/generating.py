"""Continues prompts: all at once in a compiled loop, or token by token for a stream."""

import collections
import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from tformer.api.checks import check_range
from tformer.config.sections import DecodeConfig
from tformer.config.sources import blaming
from tformer.data.chat import chat_format
from tformer.data.readers.conversations import Messages
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError
from tformer.inference.constraints import constraints_of
from tformer.inference.searching import Output, Prompts, Searcher, before_stop, has_stop, n_best
from tformer.inference.texts import fitted_length, padded_length
from tformer.layers.linear import Params

if TYPE_CHECKING:
    from tformer.inference.model import Model

NEW_TOKENS = 200  # The limit where nothing sets one.
_TOKENS_IN_ONE_GO = 4096  # A far limit must not size the KV cache of a text that may end at once.
_SMALL_BATCH = 8
_PROMPT_STEP = 256  # Reading fewer tokens of padding takes less time than compiling another width.
_log = logging.getLogger(__name__)

# A task's own way to continue a prompt: from the parameters, its ids, a key and the settings.
Sampler = Callable[[Params, np.ndarray, jax.Array, DecodeConfig], Any]


class Prompt(NamedTuple):
    """A prompt as token ids.

    `reads` is all that the model reads, special tokens included. `text` is the text that the output
    continues, which is needed to decode that output. It is empty for a reply in a chat.
    """

    reads: list[int]
    text: list[int]

    @staticmethod
    def of(tokenizer: Tokenizer, ids: list[int]) -> "Prompt":
        """The prompt for continuing the text with these `ids`."""
        return Prompt(tokenizer.as_prompt(ids), ids)


@dataclasses.dataclass(frozen=True)
class Draft:
    """An output in progress for prompt number `index`. `new` is its tokens, less the end token."""

    index: int
    sample: int
    prompt: Prompt
    limit: int
    new: list[int] = dataclasses.field(default_factory=list)
    score: float = 0.0
    ended: bool = False

    @property
    def left(self) -> int:
        """How many more tokens the draft may get."""
        return 0 if self.ended else self.limit - len(self.new)


def for_reply(model: "Model", messages: Messages) -> tuple["Model", Prompt]:
    """The model, set to stop at the end of its turn, and the prompt for its reply to `messages`."""
    chat = chat_format(model.tokenizer)
    prompt = Prompt(chat.prompt(messages), [])
    return dataclasses.replace(model, tokenizer=chat.tokenizer), prompt


def generate(model: "Model", prompts: Sequence[Prompt]) -> list[list[Output]]:
    """The outputs of each prompt: one, its n-best list, or its samples."""
    outputs = [list[Output]() for _ in prompts]
    for draft in continue_prompts(model, prompts):
        text = "".join(model.tokenizer.decode_stream(draft.new, draft.prompt.text))
        score = None if model.sampler else draft.score
        outputs[draft.index].append(Output(before_stop(text, model.decode.stop), score))
    return outputs


def continue_prompts(model: "Model", prompts: Sequence[Prompt]) -> list[Draft]:
    """The finished drafts, in the order of their prompts, and then of their samples or scores."""
    drafts = [x for index, prompt in enumerate(prompts) for x in _drafts(model, index, prompt)]
    size = 1 if len(drafts) == 1 else _padded_batch(len(drafts), model.decode.lines_at_once)
    waiting, finished = sorted(drafts, key=lambda draft: len(draft.prompt.reads)), list[Draft]()
    while waiting:
        [longer] = collections.deque(_extend_drafts(model, waiting[:size], size), 1)
        finished += [draft for draft in longer if not draft.left]
        waiting = [draft for draft in longer if draft.left] + waiting[size:]
    return sorted(finished, key=lambda draft: (draft.index, draft.sample, -draft.score))


def stream(model: "Model", prompt: Prompt) -> Iterator[str]:
    """Yields the output's text as its tokens are chosen, which in a beam search is at the end."""
    if model.decode.num_outputs:
        raise InputError("a stream has one output: unset decode.num_outputs, or call generate")

    def tokens(draft: Draft) -> Iterator[int]:
        while draft.left:
            for [longer] in _extend_drafts(model, [draft], 1, streams=model.decode.beams == 1):
                yield from longer.new[len(draft.new) :]
                draft = longer

    [first] = _drafts(model, 0, prompt)
    return until_stop(model.tokenizer.decode_stream(tokens(first), prompt.text), model.decode.stop)


def _drafts(model: "Model", index: int, prompt: Prompt) -> list[Draft]:
    """An empty draft for each sample of a prompt."""
    length = len(prompt.reads)
    warn_of_cut_prompt(model, index, len(_truncated(prompt.reads, model.context)), length)
    limit = _limit(model, index, length)
    return [Draft(index, sample, prompt, limit) for sample in range(model.decode.samples)]


def _limit(model: "Model", index: int, prompt_length: int) -> int:
    """The most new tokens for a prompt. An imported model's `max_length` counts the prompt too."""
    if model.decode.max_new_tokens or not (most := model.rules.max_length):
        return model.decode.max_new_tokens or NEW_TOKENS
    if prompt_length >= most:
        raise InputError(
            f"prompt {index + 1} has {prompt_length} tokens, and this model's generation config "
            f"allows max_length={most} in all: set decode.max_new_tokens"
        )
    return most - prompt_length


def warn_of_cut_prompt(model: "Model", index: int, read: int, length: int) -> None:
    """Logs how much of a prompt the model reads, if that is not all of it."""
    if read < length:
        _log.warning(
            "prompt %d outgrows the context of %d: the model reads the last %d of its %d tokens",
            *(index + 1, model.context, read, length),
        )


def _truncated(text: list[int], context: int) -> list[int]:
    """The tokens that the model reads of a text: all, or the last ¾ of a context if it is longer.

    A model has never seen positions past its context, and needs some of the context to write in.
    """
    return text if len(text) <= context else text[-(3 * context // 4) :]


def _extend_drafts(
    model: "Model", drafts: list[Draft], size: int, streams: bool = False
) -> Iterator[list[Draft]]:
    """Extends the drafts, as a batch of `size` rows, until each ends or fills its context.

    It yields them once, or after each token if it `streams`. No draft depends on another in the
    batch. An empty draft becomes its n-best list, of which each entry later goes on alone.
    """
    if model.sampler:
        yield [_sampled(model, model.sampler, draft) for draft in drafts]
        return
    read = [_truncated(draft.prompt.reads + draft.new, model.context) for draft in drafts]
    width = padded_length(longest := max(map(len, read)) - 1)
    width = min(width, fitted_length(longest, _PROMPT_STEP)) if model.is_costly else width
    tokens = np.full((size, width + 1), -1, np.int32)
    numbers, limits, written, allowed = np.zeros((4, size), np.int32)
    key_indices = np.zeros((size, 3), np.uint32)
    for row, (draft, ids) in enumerate(zip(drafts, read, strict=True)):
        tokens[row, -len(ids) :], written[row], allowed[row] = ids, len(draft.new), draft.left
        key_indices[row] = draft.index, len(draft.prompt.reads) + len(draft.new), draft.sample
        limits[row] = min(draft.left, model.context - len(ids) + 1)
    if model.decode.beams == 1:
        limits = np.minimum(limits, _TOKENS_IN_ONE_GO)
    searcher = Searcher.of(model, constraints_of(model), padded_length(int(limits.max())))
    prompts = Prompts(tokens, written, allowed)  # type: ignore[arg-type]
    batch, stops = searcher.start(prompts, numbers, limits, key_indices), model.decode.stop

    def should_stop(row: int, ids: list[int]) -> bool:
        draft, decode = drafts[row], model.tokenizer.decode_after
        return bool(stops) and has_stop(decode(draft.new + ids, draft.prompt.text), stops)

    if streams or stops:
        steps = (rows.best for rows in searcher.run_on_host(batch, should_stop))
        progress = steps if streams else iter(collections.deque(steps, 1))
    else:
        _, _, (_, best, _) = searcher.run(batch, searcher.prefill(prompts))
        progress = iter([jax.device_get(best)])
    for best in progress:
        yield [
            dataclasses.replace(
                draft,
                new=draft.new + ids,
                score=draft.score + score,
                ended=ended or should_stop(row, ids),
            )
            for row, draft in enumerate(drafts)
            for ids, ended, score in n_best(best, row)[: 1 if draft.new else None]
        ]


def _sampled(model: "Model", sampler: Sampler, draft: Draft) -> Draft:
    """An empty draft with all that a task's own sampler writes, up to its first end token."""
    roles, prompt = model.tokenizer.roles, draft.prompt
    read = prompt.reads if model.config.decoder_layers else roles.before_source + prompt.text
    prompt_ids = np.array(_truncated(read, model.context), np.int32)
    decode = dataclasses.replace(model.decode, max_new_tokens=draft.limit)
    key = jax.random.fold_in(jax.random.key(decode.seed), draft.index)
    key = jax.random.fold_in(key, draft.sample)
    with blaming("the task's generate"):
        ids = np.asarray(sampler(model.params, prompt_ids, key, decode))
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise InputError(
            f"a task's generate must return one row of ids, not {ids.dtype} of {ids.shape}"
        )
    check_range(ids, model.tokenizer.vocab_size, "the task's generate wrote id", "model.vocab_size")
    new = itertools.takewhile(lambda token: token not in roles.ends, ids[: draft.limit].tolist())
    return dataclasses.replace(draft, new=[*new], ended=True)


def _padded_batch(count: int, batch_size: int) -> int:
    """The batch size for `count` rows: a small one if they fit it, and else `batch_size`."""
    return min(batch_size, _SMALL_BATCH) if count <= _SMALL_BATCH else batch_size


def until_stop(pieces: Iterable[str], stops: Sequence[str]) -> Iterator[str]:
    """`before_stop` for a stream. What may be the start of a stop string waits for more text."""
    held = ""
    for piece in pieces:
        if has_stop(held := held + piece, stops):
            break
        may_start = (at for at in range(len(held)) if any(x.startswith(held[at:]) for x in stops))
        if safe := next(may_start, len(held)):
            yield held[:safe]
            held = held[safe:]
    if rest := before_stop(held, stops):
        yield rest
