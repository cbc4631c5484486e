"""`python -m mcbm`"""

from mcbm.cli import main

raise SystemExit(main())
