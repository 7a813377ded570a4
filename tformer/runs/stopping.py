"""The signals that ask a launch to save and stop. A sweep's supervisor needs them without JAX."""

import signal


def stop_signals() -> list[signal.Signals]:
    """Ctrl-C, SIGTERM, and a closed terminal's SIGHUP unless that is ignored, as under `nohup`."""
    hangup = getattr(signal, "SIGHUP", None)  # Windows has none.
    heeds_hangup = hangup and signal.getsignal(hangup) is not signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([hangup] if hangup and heeds_hangup else [])]
