"""Runs the `cism` command as `python -m cism_server`."""

from cism_server.cli import main

raise SystemExit(main())
