"""The Transformer of "Attention Is All You Need" as pure JAX functions.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line
can answer `--help`, and set up the process, before JAX loads.
"""

import time

import lazy_loader

__version__ = "0.2.0"
_IMPORTED_NS = time.time_ns()  # A file that changes after this may differ from the code that runs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
