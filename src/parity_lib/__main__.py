import sys

from parity_lib.cli import main

sys.exit(main())
