"""The Transformer of "Attention Is All You Need" as pure JAX functions.

`__init__.pyi` lists the public names. Each is imported on first use, so that the command line
can answer `--help`, and set up the process, before JAX loads.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
