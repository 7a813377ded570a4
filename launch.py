"""`python launch.py COMMAND` in a checkout is `tformer COMMAND` once installed."""

import sys

from tformer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
