from cism_server.cli import main

raise SystemExit(main())
