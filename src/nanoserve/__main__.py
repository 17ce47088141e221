"""Makes `python -m nanoserve` work. The supervisor starts the services this way."""

from nanoserve.cli.main import main

raise SystemExit(main())
