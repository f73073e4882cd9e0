import sys

from bitroof.cli import main

sys.exit(main())
