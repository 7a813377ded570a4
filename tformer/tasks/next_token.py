"""Next-token prediction: a decoder predicts each token of a text from those before it."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.data.batches import UNSCORED, Encoded
from tformer.data.chat import chat_format, conversation_examples
from tformer.data.corpus import Corpus
from tformer.data.packing.documents import PackedDocuments
from tformer.data.packing.examples import PackedExamples
from tformer.data.packing.pairs import pack_pairs
from tformer.data.readers.columns import Example
from tformer.data.readers.conversations import Messages, learned_turns
from tformer.data.splits import reads_pairs
from tformer.data.token_ids import as_given, has_masks, unmasked
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError
from tformer.inference.generating import Prompt, for_reply, generate
from tformer.inference.model import Model
from tformer.inference.predicting import Prediction, joined, predict_texts
from tformer.inference.scoring import decoder_windows, fits_context
from tformer.inference.searching import before_stop
from tformer.inference.texts import encode_examples
from tformer.tasks.objective import (
    Metrics,
    Objective,
    Packed,
    bits_per_byte,
    document_parts,
    log_samples,
    mean_loss,
    perplexity,
)

_SAMPLE_TOKENS = 40


class NextToken(Objective):
    """Causal language modelling. A text's source is its prompt, which is read but not predicted."""

    spec = OBJECTIVE_SPECS["next_token"]

    def pack(self, experiment: Experiment, corpus: Corpus, tokenizer: Tokenizer) -> Packed:
        """Whole conversations or pairs of a prompt and its completion, or documents end to end."""

        def encode(examples: list[Example]) -> list[Encoded]:
            return [x for (cell,) in examples for x in conversation_examples(tokenizer, cell)]

        def encode_ids(examples: list[Example]) -> list[Encoded]:
            rows = (_from_ids(as_given(cell, corpus), tokenizer) for (cell,) in examples)
            return [part for row in rows for part in row.in_windows(length)]

        length = experiment.data.max_length
        if has_masks(corpus):  # Such rows are prompts with their replies, which stay together.
            return PackedExamples(corpus, tokenizer, length, encode_ids, ("rows of ids",))
        if corpus.holds_chat:
            layout = "conversations", chat_format(tokenizer).date
            return PackedExamples(corpus, tokenizer, length, encode, layout)
        if reads_pairs(experiment):
            return pack_pairs(experiment, corpus, tokenizer, source_rows=False)
        return PackedDocuments(corpus, tokenizer, length)

    def evaluate(
        self,
        model: Model,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The loss on all of the text: a prompt that does not fit beside it loses its start."""
        examples = document_parts(examples)
        encoded = encode_examples(model, examples)
        texts = [decoder_windows(model, *pair, end=True) for pair in encoded]
        found = joined(predict_texts(model, texts))
        metrics = _losses(found) | {
            "bits_per_byte": bits_per_byte(found, (x[-1] for x in examples))
        }
        if not final and experiment.train.eval_samples:
            _log_continuation(model, examples[0])
        if final and len(examples[0]) == 2:
            metrics["cut_prompts"] = sum(not fits_context(model, *pair, True) for pair in encoded)
        return metrics

    def evaluate_chat(
        self, model: Model, cells: Sequence[str], experiment: Experiment, *, final: bool
    ) -> Metrics:
        """The loss on the assistant's replies. A long conversation is read in consecutive parts."""
        examples = (x for cell in cells for x in conversation_examples(model.tokenizer, cell))
        [found] = predict_texts(
            model, [(x for each in examples for x in each.in_windows(model.context))]
        )
        replies = [model.tokenizer.decode(found.targets.tolist())]
        if not final and experiment.train.eval_samples:
            _log_reply(model, json.loads(cells[0]))
        return _losses(found) | {"bits_per_byte": bits_per_byte(found, replies)}

    def evaluate_ids(
        self, model: Model, documents: Iterable[list[int]], experiment: Experiment
    ) -> Metrics:
        """The loss on documents of token ids.

        Without a tokenizer there is no start token, so a document's first id is read but not
        scored.
        """
        tokenizer, texts = model.tokenizer, list[str]()

        def examples() -> Iterator[Encoded]:
            for given in documents:
                if tokenizer:
                    texts.append(tokenizer.decode([x for x in given if x >= 0]))
                yield from _from_ids(given, tokenizer).in_windows(model.context)

        [found] = predict_texts(model, [examples()])
        if not len(found.targets):
            raise InputError("there are too few token ids to score: each document has only one")
        return _losses(found) | ({"bits_per_byte": bits_per_byte(found, texts)} if texts else {})


def _from_ids(given: list[int], tokenizer: Tokenizer | None) -> Encoded:
    """An example that predicts these ids, except those given as ~id, which are only read.

    If the first id is to be predicted, the tokenizer's start token is put before it.
    """
    opening = tokenizer.as_prompt([]) if tokenizer and given[0] >= 0 else []
    ids = np.array([*(~x for x in opening), *given])
    return Encoded(unmasked(ids[:-1]).tolist(), np.maximum(ids[1:], UNSCORED).tolist(), [])


def _losses(found: Prediction) -> Metrics:
    return {"loss": (loss := mean_loss(found)), "perplexity": perplexity(loss)}


def _log_continuation(model: Model, example: Example) -> None:
    """Logs how the model continues the example's prompt, or else the first words of its text."""
    *given, text = example
    prompt = "".join(given) or text[: min(30, len(text) // 2)].rsplit(" ", 1)[0]
    reference = text if given else text[len(prompt) :]
    read = Prompt.of(model.tokenizer, model.tokenizer.encode(prompt))
    log_samples([prompt], [_sample(model, read)], [reference[:60]])


def _log_reply(model: Model, messages: Messages) -> None:
    """Logs how the model answers in the place of the conversation's last reply."""
    last = learned_turns(messages)[-1]
    asked, reference = (message["content"][:60] for message in messages[last - 1 : last + 1])
    log_samples([asked], [_sample(*for_reply(model, messages[:last]))], [reference])


def _sample(model: Model, prompt: Prompt) -> str:
    """One short output, cut at a stop string afterwards, which saves a wait for each token."""
    decode = dataclasses.replace(
        model.decode, max_new_tokens=_SAMPLE_TOKENS, num_outputs=None, stop=()
    )
    [[output]] = generate(dataclasses.replace(model, decode=decode), [prompt])
    return before_stop(output.text, model.decode.stop)
