import sys

from rljob_cli.main import main

sys.exit(main())
