"""`python -m tsa_jax` is `tsa-jax`."""

import sys

from tsa_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
