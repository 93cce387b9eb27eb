"""`python -m portalazy`."""

import sys

from portalazy._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
