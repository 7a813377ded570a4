"""Lists what users' programs may rely on: python -m tests.public_surface rewrites the snapshot."""

import inspect
from pathlib import Path

import jax

import tformer
from tformer.cli.flags import SHARED_OPTIONS
from tformer.cli.main import COMMANDS
from tformer.config.experiment import SECTIONS, flatten, specs
from tformer.config.loading import built_in_experiments
from tformer.config.model import SLOTS
from tformer.decoding.search import Hypotheses
from tformer.explain.rendering import Page
from tformer.inference.guessing import Candidate, Fill
from tformer.inference.model import Score
from tformer.models.transformer import by_path
from tformer.sweeps.reporting import Report

SNAPSHOT = Path(__file__).with_suffix(".txt")

# The members that the manual names, of public classes and of what public functions return.
MEMBERS = {
    tformer.Model: "translate generate stream next_tokens fill score explain",
    tformer.ModelConfig: "key_width value_width key_value_heads own_layers",
    tformer.Tokenizer: "encode decode pieces as_source as_prompt vocab_size start_id end_id "
    "pad_id mask_id",
    tformer.Call: "layer dropout_key causal cross mask bias tap",
    tformer.NNXMultiHeadAttention: "params",
    tformer.NNXBlock: "params",
    tformer.NNXStack: "params",
    tformer.NNXModel: "params",
    Candidate: "token probability",
    Fill: "text gaps",
    Hypotheses: "tokens lengths scores ended",
    Page: "html save",
    Report: "rows",
    Score: "log_prob tokens token_log_probs",
}


def signature(name, function):
    """A line for each argument, so that a new one only adds a line."""
    yield name
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    for place, parameter in enumerate(parameters):
        default = parameter.default
        plain = default is parameter.empty or isinstance(default, int | float | str | tuple | None)
        bare = parameter.replace(annotation=parameter.empty, default=default if plain else ...)
        where = f" at {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({bare}){where}".replace("Ellipsis", "...")


def names():
    for name in sorted(tformer.__all__):
        thing = getattr(tformer, name)
        if thing in (*SECTIONS.values(), tformer.Call):  # Their fields follow below.
            yield name
        elif isinstance(thing, type) and issubclass(thing, Exception):
            yield from (f"{name} is a {base.__name__}" for base in thing.__bases__)
        else:
            yield from signature(name, thing.__init__ if isinstance(thing, type) else thing)


def members():
    tokenizer = tformer.Tokenizer(SNAPSHOT.parent / "runs/format_1/run/tokenizer.json")
    for owner, listed in MEMBERS.items():
        fields = getattr(owner, "__dataclass_fields__", ())
        known = {*dir(tokenizer if owner is tformer.Tokenizer else owner), *fields}
        for name in filter(known.__contains__, listed.split()):
            member, label = getattr(owner, name, None), f"{owner.__name__}.{name}"
            is_method = inspect.isfunction(member) and name not in fields
            yield from signature(label, member) if is_method else [label]


def paths():
    """Of the parameters and the taps, in a model that has every optional part."""
    switches = ["qk_norm", "embedding_norm", "output_transform", "logit_bias"]
    config = tformer.ModelConfig(
        **dict(vocab_size=9, encoder_layers=1, decoder_layers=1, tie_embeddings=False),
        **dict(positions="learned", feed_forward="gated", norm_placement="pre"),
        **dict.fromkeys(switches, True),
    )
    params, ids = jax.eval_shape(lambda: tformer.init_model(jax.random.key(0), config)), [1, 2]
    forward = tformer.capture(tformer.apply_model)
    _, seen = jax.eval_shape(lambda params: forward(params, config, ids, ids), params)
    yield from (f"parameter {path}" for path in by_path(params))
    yield from (f"tap {name}" for name in seen)


def flags():
    everything = specs(tformer.Experiment())
    yield from (f"--{name}" for name in SHARED_OPTIONS)
    for name, command in COMMANDS.items():
        yield f"tformer {name}"
        for flag, option in command.OPTIONS.items():
            default = "REQUIRED" if option.required else repr(option.default)
            yield f"tformer {name} --{flag}={default}"
        yield from (f"tformer {name} --{start}*" for start in command.FIELDS)
    for name, default in flatten(tformer.Experiment()).items():
        yield f"--{name}={default!r}"
        choices = everything[name].choices or SLOTS.get(name.removeprefix("model."), ())
        yield from (f"--{name} takes {choice}" for choice in choices)


def experiments():
    for name in built_in_experiments():
        experiment = tformer.load_experiment(name)
        own = [flag for flag in specs(experiment) if flag.startswith("options.")]
        yield f"--experiment={name}"
        yield from (f"--experiment={name} --sweep={sweep}" for sweep in experiment.sweeps)
        yield from (f"--experiment={name} --{flag}" for flag in own)


def surface():
    return [*names(), *members(), *paths(), *flags(), *experiments()]


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{line}\n" for line in surface()), "utf-8")
