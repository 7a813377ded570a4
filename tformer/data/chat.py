"""A conversation as tokens, by the model's chat template. Templates run in Jinja's sandbox."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from tformer.data.batches import UNSCORED, Encoded
from tformer.data.cache import cached_json, fingerprint
from tformer.data.corpus import Corpus
from tformer.data.readers.conversations import Messages, learned_turns
from tformer.data.readers.fields import unread_error
from tformer.data.tokenizer import AS_TEXT, Tokenizer
from tformer.errors import InputError, one_line

# A model that has no template learns to chat with this one.
PLAIN_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role | capitalize + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt }}"
)
_PROBE = "zyx"  # The content of the reply from which a template's closing token is read off.
_THINKING_TAG = re.compile(r"\W+think\W+", re.IGNORECASE)
_OPEN_TAG = re.compile(r"(<[^<>]+>)\s*\Z")


class ChatFormat:
    """A tokenizer's chat template, rendered as `apply_chat_template` of `transformers` does.

    But only the template writes special tokens: their spellings in a message stay text, except for
    the tags around a reply's thinking, which a model with such a template writes itself. Its
    `tokenizer` counts the token that closes a reply among its end tokens. `special_ids` are those
    of a short conversation, and `date` is the day that the template prints, if it prints one.
    """

    def __init__(self, tokenizer: Tokenizer, date: str = "") -> None:
        if not tokenizer.chat_template:
            raise InputError(
                "this model has no chat template: use generate, or fine-tune it on conversations"
            )
        with _template_errors():
            self._template = _environment(date).from_string(tokenizer.chat_template)
        self.date = date if "strftime_now" in tokenizer.chat_template else ""
        ids = {"bos": tokenizer.start_id, "eos": tokenizer.end_id, "pad": tokenizer.pad_id}
        usual = {f"{role}_token": tokenizer.spelling(x) for role, x in ids.items()}
        named = usual if tokenizer.roles.named is None else tokenizer.roles.named
        self._variables = {"tools": None, "documents": None, **named}
        spellings = {x: tokenizer.spelling(x) for x in tokenizer.special_ids}
        self._special = re.compile("|".join(map(re.escape, spellings.values())) or "(?!)")
        writable = (spellings[x] for x in spellings.keys() - tokenizer.roles.banned)
        thinks = "think" in tokenizer.chat_template.lower()
        self._thinking_tags = {x for x in writable if thinks and _THINKING_TAG.fullmatch(x)}
        turns, _, closing = self._probe().rpartition(_PROBE)
        added = {x: tokenizer.spelling(x) for x in tokenizer.added_ids}
        found = sorted(
            (closing.find(x), -len(x), token) for token, x in added.items() if x in closing
        )
        closers = [token for *_, token in found]
        special = [token for token in closers if token in tokenizer.special_ids]
        self._closer = [*special, *reversed(closers), tokenizer.end_id][0]
        self.tokenizer = tokenizer.reading_spellings([self._closer])
        self.special_ids = sorted(
            {self._closer, *(x for x in tokenizer.special_ids if added[x] in turns)}
        )

    def render(self, messages: Messages, *, for_reply: bool = False) -> str:
        """The messages as text. With `for_reply`, the opening of the assistant's turn follows."""
        marked = [{key: self._as_text(x[key], x["role"]) for key in x} for x in messages]
        with _template_errors():
            return self._template.render(
                messages=marked, add_generation_prompt=for_reply, **self._variables
            )

    def prompt(self, messages: Messages) -> list[int]:
        """The token ids that the model reads before it replies to `messages`."""
        return self._opening(self.render(messages, for_reply=True))

    def examples(self, messages: Messages) -> list[Encoded]:
        """A conversation's training examples. Each reply follows its `prompt`, and is closed.

        As a rule there is one example. But some templates rewrite earlier turns. There a reply
        begins another example, because its prompt does not start with the example so far.
        """
        found, ids, targets = [], list[int](), list[int]()
        for turn, before, prompt in self._prompts(messages):
            if prompt[: len(ids)] != ids:
                found.append(Encoded(ids[:-1], targets[1:], []))
                targets = []
            reply = self._reply(messages[: turn + 1], before)
            written = [*self.tokenizer.encode_after(prompt[-1], reply), self._closer]
            targets += [UNSCORED] * (len(prompt) - len(targets)) + written
            ids = prompt + written
        return [*found, Encoded(ids[:-1], targets[1:], [])]

    def check(self, messages: Messages) -> None:
        """Refuses a conversation that the template refuses, or of which it would drop a field."""
        self.render(messages)
        for at, message in enumerate(messages):
            for name in sorted(message.keys() - {"role", "content", "train", "name"}):
                without = {key: x for key, x in message.items() if key != name}
                if len({self._shown([*messages[:at], x]) for x in (message, without)}) == 1:
                    raise unread_error(f"message {at + 1}", [name], "the chat template")

    def _prompts(self, messages: Messages) -> Iterator[tuple[int, str, list[int]]]:
        """Each reply that is learned, with its `prompt` as text and as ids.

        Tokenizing starts anew at a special token, so what one prompt has up to its last closing
        token is not encoded again for the next.
        """
        closer, text, ids = self.tokenizer.spelling(self._closer), "", list[int]()
        for turn in learned_turns(messages):
            before = self.render(messages[:turn], for_reply=True)
            if ids and before.startswith(text):
                prompt = ids + self.tokenizer.encode_after(self._closer, before[len(text) :])
            else:
                prompt = self._opening(before)
            yield turn, before, prompt
            if self._closer in self.tokenizer.special_ids and closer in before:
                text = before[: before.rindex(closer) + len(closer)]
                ids = prompt[: len(prompt) - prompt[::-1].index(self._closer)]

    def _shown(self, messages: Messages) -> str:
        """The last message as training shows it: a reply's own text, or else the whole prompt."""
        if messages[-1]["role"] != "assistant" or len(messages) == 1:
            return self.render(messages, for_reply=True)
        return self._reply(messages, self.render(messages[:-1], for_reply=True))

    def _opening(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) or [*self.tokenizer.roles.start]

    def _reply(self, messages: Messages, before: str) -> str:
        """What the model must write after the prompt `before`, up to the token that closes it.

        That is the last message as the template prints it. But a template may cut a finished reply,
        as of its thinking, or print it after another prompt. Then it is the content itself.
        """
        whole, content = self.render(messages), messages[-1]["content"]
        if not whole.startswith(before) and len(messages) > 2:  # As if it moves the system prompt.
            with contextlib.suppress(InputError):
                return self._reply(messages[-2:], self.render(messages[-2:-1], for_reply=True))
        if (tag := _OPEN_TAG.search(before[-100:])) and content.lstrip().startswith(tag[1]):
            content = content.lstrip().removeprefix(tag[1])  # The prompt has opened it, as <think>.
            content = content if tag[0] == tag[1] else content.lstrip()
        content = self._as_text(content, "assistant")
        reply, closer, _ = whole[len(before) :].partition(self.tokenizer.spelling(self._closer))
        is_whole = whole.startswith(before) and "".join(content.split()) in "".join(reply.split())
        return (reply if closer else reply.rstrip()) if is_whole else content

    def _as_text(self, value: Any, role: str) -> Any:
        """A message's field, with each special token's spelling in it marked as text."""
        if not isinstance(value, str):
            return value
        tags = self._thinking_tags if role == "assistant" else ()
        return self._special.sub(lambda x: x[0] if x[0] in tags else AS_TEXT.join(x[0]), value)

    def _probe(self) -> str:
        """A short conversation as text, or nothing if the template refuses it."""
        turns = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _PROBE}]
        for system in ([], [{"role": "system", "content": "a"}]):  # A template may insist on one.
            with contextlib.suppress(InputError):
                return self.render([*system, *turns])
        return ""


@functools.lru_cache(maxsize=4)
def _chat_format(tokenizer: Tokenizer, template: str | None, date: str) -> ChatFormat:
    """Caches a `ChatFormat`. `template` is in the key, because a tokenizer's can be replaced."""
    return ChatFormat(tokenizer, date)


def chat_format(tokenizer: Tokenizer) -> ChatFormat:
    """The cached `ChatFormat` for the template and the date that the tokenizer has now."""
    return _chat_format(tokenizer, tokenizer.chat_template, tokenizer.chat_date)


def conversation_examples(tokenizer: Tokenizer, cell: str) -> list[Encoded]:
    """The training examples of a conversation, which a corpus's cell holds as JSON."""
    return chat_format(tokenizer).examples(json.loads(cell))


def check_conversations(corpus: Corpus, tokenizer: Tokenizer) -> None:
    """Refuses a corpus with a conversation that `ChatFormat.check` refuses, and names its line."""

    def check() -> bool:
        for number, (cell,) in enumerate(corpus.examples(), 1):
            try:
                if cell.strip():
                    chat.check(json.loads(cell))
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


def _environment(date: str) -> jinja2.Environment:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def as_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    def today(form: str) -> str:
        now = datetime.datetime.fromisoformat(date) if date else datetime.datetime.now()
        return now.strftime(form)

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = as_json
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = today
    return environment
