"""The package's exceptions. Each message is one line that names the cause and the cure."""


class TformerError(Exception):
    """Base of every error that tformer raises on purpose."""


class ConfigError(TformerError, ValueError):
    """A flag, a config value or an experiment file cannot be used."""


class InputError(TformerError, ValueError):
    """An argument of a function, a corpus or a text file cannot be used."""


class RunError(TformerError):
    """A run folder cannot be opened, resumed or written, or training diverged."""


class WriteError(TformerError, OSError):
    """A file cannot be written, as when the disk is full."""


def one_line(error: BaseException) -> str:
    """What went wrong, with the error's class unless it is one of these."""
    message = " ".join(str(error).split())
    return message if isinstance(error, TformerError) else f"{type(error).__name__}: {message:.500}"
