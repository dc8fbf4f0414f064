"""`python -m lorabake` is the `lorabake` command."""

import sys

from lorabake.cli import main

if __name__ == "__main__":
    sys.exit(main())
