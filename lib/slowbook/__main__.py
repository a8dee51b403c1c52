import sys

from slowbook.cli import main

sys.exit(main())
