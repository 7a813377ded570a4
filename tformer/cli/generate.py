"""Continues a prompt or replies to it with a language model, and streams the tokens."""

import re
import sys

from tformer.cli.flags import MODEL_FIELDS, PREDICTING_OPTIONS, Arguments, Option
from tformer.cli.opening import open_model
from tformer.cli.output import candidate_table, json_line, open_output
from tformer.errors import ConfigError

OPTIONS = PREDICTING_OPTIONS | {
    "prompt": Option("The text to continue. Unset: the start of a document.", "", once=True),
    "chat": Option(
        "Reply to the prompt as a user's message, using the model's chat template.", False
    ),
    "system": Option("The system prompt, for --chat."),
    "top": Option(
        "Do not generate, but print this many most probable next tokens, with their probabilities.",
        at_least=1,
    ),
}
FIELDS = ("decode.", "mesh.", *MODEL_FIELDS)

_CONTROLS = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


def run(arguments: Arguments) -> None:
    """Prints the continuation alone. A terminal is shown the prompt before it."""
    prompt, top = arguments.options["prompt"], arguments.options["top"]
    if top and any(name.startswith("decode.") for name in arguments.overrides):
        raise ConfigError("--top prints the model's own probabilities: leave out --decode.*")
    chats, system = arguments.options["chat"], arguments.options["system"]
    if (system and not chats) or (chats and (top or not prompt)):
        raise ConfigError("--chat needs a --prompt and takes no --top, and --system needs --chat")
    messages = [{"role": x, "content": y} for x, y in (("system", system), ("user", prompt)) if y]
    model, _ = open_model(arguments)
    with open_output("-") as output:
        if top:
            print(candidate_table(model.next_tokens([prompt], top=top)[0]), file=output)
            return
        if model.decode.num_outputs:
            outputs = model.chat(messages) if chats else model.generate([prompt])[0]
            print(json_line(outputs), file=output)
            return
        pieces = model.chat(messages, stream=True) if chats else model.stream(prompt)
        if output.isatty() and not chats:
            print(prompt, end="", file=sys.stderr, flush=True)
        for piece in pieces:
            shown = _CONTROLS.sub("\ufffd", piece) if output.isatty() else piece
            print(shown, end="", file=output, flush=True)
        print(file=output)
