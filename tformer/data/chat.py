"""A conversation as tokens, by the model's chat template. Templates run in Jinja's sandbox."""

import contextlib
import datetime
import functools
import json
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tformer.data.batches import UNSCORED, Encoded
from tformer.data.cache import cached_json, fingerprint
from tformer.data.conversations import Messages
from tformer.data.corpus import Corpus
from tformer.data.tokenizer import Tokenizer
from tformer.errors import InputError, one_line

# A model that has no template learns to chat with this one.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)


class ChatFormat:
    """A tokenizer's chat template, rendered as `apply_chat_template` of `transformers` does.

    Its `tokenizer` reads a special token's spelling as that token. It also counts the token with
    which the template closes a reply among its end tokens.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "this model has no chat template: use generate, or fine-tune it on conversations"
            )
        with _template_errors():
            self._template = _environment().from_string(tokenizer.chat_template)
        ids = {"bos": tokenizer.start_id, "eos": tokenizer.end_id, "pad": tokenizer.pad_id}
        self._spellings = {f"{role}_token": tokenizer.spelling(x) for role, x in ids.items()}
        self.tokenizer = tokenizer.reading_spellings(self._closing_tokens(tokenizer))

    def render(self, messages: Messages, *, for_reply: bool = False) -> str:
        """The messages as text. With `for_reply`, the opening of the assistant's turn follows."""
        with _template_errors():
            return self._template.render(
                messages=messages, add_generation_prompt=for_reply, tools=None, **self._spellings
            )

    def prompt(self, messages: Messages) -> list[int]:
        """The token ids that the model reads before it replies to `messages`."""
        return self.tokenizer.encode(self.render(messages, for_reply=True))

    def examples(self, messages: Messages) -> list[Encoded]:
        """A conversation's training examples, whose targets are the replies and their end tokens.

        As a rule there is one example. But some templates rewrite earlier turns. There a reply
        begins another example, so that it follows what the model would read when it writes it.
        """
        found, text, replies = list[Encoded](), "", list[range]()
        for turn in (at for at, x in enumerate(messages) if at and x["role"] == "assistant"):
            before = self.render(messages[:turn], for_reply=True)
            whole = self.render(messages[: turn + 1]).rstrip()
            if not whole.startswith(text):
                found.append(self._example(text, replies))
                replies = []
            text = whole
            replies.append(range(_shared_length(before, whole), len(whole)))
        found.append(self._example(text, replies))
        if not any(target != UNSCORED for each in found for target in each.targets):
            raise InputError("the chat template leaves the assistant's replies out")
        return found

    def _example(self, text: str, replies: list[range]) -> Encoded:
        """An example that scores the tokens which end in `replies`, ranges of characters."""
        ids, ends = self.tokenizer.encode_with_ends(text)
        in_reply = bytearray(len(text) + 1)  # Indexed like `ends`: character i is at i + 1.
        for reply in replies:
            in_reply[reply.start + 1 : reply.stop + 1] = b"\1" * len(reply)
        targets = [x if in_reply[end] else UNSCORED for x, end in zip(ids, ends, strict=True)]
        return Encoded(ids[:-1], targets[1:], [])

    def _closing_tokens(self, tokenizer: Tokenizer) -> list[int]:
        """The special tokens with which the template ends an assistant's reply."""
        with contextlib.suppress(InputError):  # A template may insist on a system prompt.
            text = self.render([{"role": x, "content": "a"} for x in ("user", "assistant")])
            return [
                x for x in tokenizer.special_ids if text.rstrip().endswith(tokenizer.spelling(x))
            ]
        return []


@functools.lru_cache(maxsize=4)
def _chat_format(tokenizer: Tokenizer, template: str | None) -> ChatFormat:
    """Caches a `ChatFormat`. `template` is in the key, because a tokenizer's can be replaced."""
    return ChatFormat(tokenizer)


def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """The cached `ChatFormat` for the template that the tokenizer has now."""
    return _chat_format(tokenizer, tokenizer.chat_template)


def conversation_examples(tokenizer: Tokenizer, cell: str) -> list[Encoded]:
    """The training examples of a conversation, which a corpus's cell holds as JSON."""
    return chat_format(tokenizer).examples(json.loads(cell))


def check_conversations(corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Refuses a corpus with a conversation that the template refuses, and names its line."""

    def check() -> bool:
        for number, (cell,) in enumerate(corpus.examples(), 1):
            try:
                chat.render(json.loads(cell))
            except InputError as error:
                location = getattr(cell, "location", f"{corpus.name}, conversation {number}")
                raise InputError(f"{location}: {error}") from None
        return True

    chat = chat_format(tokenizer)
    cached_json("conversations", fingerprint(corpus.cache_key, tokenizer.chat_template), check)


@contextlib.contextmanager
def _template_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template can raise whatever Python's operators can.
        raise InputError(f"the chat template fails: {one_line(error)}") from None


class _GenerationTag(jinja2.ext.Extension):
    """Some templates mark replies with {% generation %}, which leaves their text as it is."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = as_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment


def _shared_length(one: str, other: str) -> int:
    """The length of the longest start that two texts share."""
    if other.startswith(one):  # The usual case, and far quicker in a long conversation.
        return len(one)
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (x, y) in pairs if x != y), len(other))
