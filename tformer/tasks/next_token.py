"""Next-token prediction: a decoder predicts each token of a text from those before it."""

import dataclasses
import json
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tformer.config.experiment import Experiment
from tformer.config.objectives import OBJECTIVE_SPECS
from tformer.data.batches import UNSCORED, Encoded, continuation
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
from tformer.inference.bundle import ModelBundle
from tformer.inference.generating import Prompt, for_reply, generate
from tformer.inference.predicting import Prediction, joined, predict_texts
from tformer.inference.texts import encode_examples
from tformer.tasks.metrics import (
    Metrics,
    bits_per_byte,
    document_parts,
    log_samples,
    mean_loss,
    perplexity,
)
from tformer.tasks.objective import Objective, Packed

_SAMPLE_TOKENS = 40


class NextToken(Objective):
    """Causal language modelling. A text's source is its prompt, which is read but not predicted."""

    spec = OBJECTIVE_SPECS["next_token"]
    method = "generate"
    pipeline_tag, auto_class = "text-generation", "AutoModelForCausalLM"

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
        model: ModelBundle,
        examples: Sequence[Example],
        experiment: Experiment,
        *,
        final: bool,
    ) -> Metrics:
        """The loss on all of the text: a prompt that does not fit beside it loses its start."""
        examples = document_parts(examples)
        encoded = encode_examples(model, examples)
        texts = [self.scoring_examples(model, *pair, end=True) for pair in encoded]
        found = joined(predict_texts(model, texts))
        metrics = _losses(found) | {
            "bits_per_byte": bits_per_byte(found, (x[-1] for x in examples))
        }
        if not final and experiment.train.eval_samples:
            _log_continuation(model, examples[0])
        if final and len(examples[0]) == 2:
            metrics["cut_prompts"] = sum(not _fits_context(model, *pair, True) for pair in encoded)
        return metrics

    def evaluate_chat(
        self, model: ModelBundle, cells: Sequence[str], experiment: Experiment, *, final: bool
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
        self, model: ModelBundle, documents: Iterable[list[int]], experiment: Experiment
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

    def scoring_examples(
        self, model: ModelBundle, source: list[int], text: list[int], end: bool
    ) -> Iterator[Encoded]:
        """Windows of the context's length over a prompt and its text.

        If the two do not fit together, the prompt loses its start.
        """
        if not _fits_context(model, source, text, end):
            source = source[-max(model.context - len(text) - 1, model.context // 2) :]
        tokens, targets, *_ = continuation(source, text, model.tokenizer)
        length = len(tokens) - (not end)
        yield from Encoded(tokens[:length], targets[:length], []).in_windows(model.context)

    def check_scorable(
        self, model: ModelBundle, source: list[int], text: list[int], end: bool, number: int
    ) -> None:
        """Refuses a prompt that the model could not read whole beside its text."""
        if not _fits_context(model, source, text, end):
            raise InputError(
                f"line {number} has a prompt of {len(source)} tokens and a text of "
                f"{len(text)}, which outgrow the context of {model.context}: shorten one of them"
            )

    def input_ids(self, model: ModelBundle, text: str) -> list[int]:
        """The text as a prompt."""
        return model.tokenizer.as_prompt(model.tokenizer.encode(text))


def _from_ids(given: list[int], tokenizer: Tokenizer | None) -> Encoded:
    """The example of these ids, where ~id carries no loss. If the first does, a start opens it."""
    opening = tokenizer.as_prompt([]) if tokenizer and given[0] >= 0 else []
    ids = np.array([*(~x for x in opening), *given])
    return Encoded(unmasked(ids[:-1]).tolist(), np.maximum(ids[1:], UNSCORED).tolist(), [])


def _losses(found: Prediction) -> Metrics:
    return {"loss": (loss := mean_loss(found)), "perplexity": perplexity(loss)}


def _fits_context(model: ModelBundle, prompt: list[int], text: list[int], end: bool) -> bool:
    """Whether the model reads all of a prompt for each token of the text that it scores."""
    return (
        not prompt or len(model.tokenizer.as_prompt(prompt)) + len(text) + end - 1 <= model.context
    )


def _log_continuation(model: ModelBundle, example: Example) -> None:
    """Logs how the model continues the example's prompt, or else the first words of its text."""
    *given, text = example
    prompt = "".join(given) or text[: min(30, len(text) // 2)].rsplit(" ", 1)[0]
    reference = text if given else text[len(prompt) :]
    read = Prompt.of(model.tokenizer, model.tokenizer.encode(prompt))
    log_samples([prompt], [_sample(model, read)], [reference[:60]])


def _log_reply(model: ModelBundle, messages: Messages) -> None:
    """Logs how the model answers in the place of the conversation's last reply."""
    last = learned_turns(messages)[-1]
    asked, reference = (message["content"][:60] for message in messages[last - 1 : last + 1])
    log_samples([asked], [_sample(*for_reply(model, messages[:last]))], [reference])


def _sample(model: ModelBundle, prompt: Prompt) -> str:
    decode = dataclasses.replace(model.decode, max_new_tokens=_SAMPLE_TOKENS)
    return generate(dataclasses.replace(model, decode=decode), [prompt])[0][0].text
