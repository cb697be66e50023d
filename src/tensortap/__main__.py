"""`python -m tensortap`."""

import sys

from tensortap._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
