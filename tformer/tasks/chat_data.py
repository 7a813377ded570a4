"""Readies conversations for training: the text that a tokenizer learns from, and its template."""

import dataclasses
import json
import logging

from tformer.data.chat import PLAIN_TEMPLATE
from tformer.data.corpus import Corpus
from tformer.data.tokenizer import Tokenizer

_log = logging.getLogger(__name__)


def as_plain_text(corpus: Corpus) -> Corpus:
    """The corpus with its conversations, if any, as plain text for a tokenizer to learn from."""

    def words(cell: str) -> str:
        return "\n\n".join(f"{x['role'].capitalize()}:\n{x['content']}" for x in json.loads(cell))

    if not corpus.holds_chat:
        return corpus
    return dataclasses.replace(
        corpus, examples=lambda: ((x and words(x),) for (x,) in corpus.examples())
    )


def ensure_chat_template(tokenizer: Tokenizer) -> None:
    """Gives a tokenizer that has no chat template the plain one, which is saved with the run."""
    if not tokenizer.chat_template:
        _log.info("The tokenizer has no chat template, so it gets one with User: and Assistant:")
        tokenizer.chat_template = PLAIN_TEMPLATE
