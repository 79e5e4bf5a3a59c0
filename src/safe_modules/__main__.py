import sys

from safe_modules.cli import main

sys.exit(main())
