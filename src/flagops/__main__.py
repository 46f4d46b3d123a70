from flagops.cli import main

raise SystemExit(main())
