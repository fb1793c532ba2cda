import sys

from lampwork.cli import main

sys.exit(main())
