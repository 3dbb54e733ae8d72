"""``python -m safecheckpoint``, which is the same command as ``safecheckpoint``."""

import sys

from ._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
