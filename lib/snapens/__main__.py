from snapens.cli import main

raise SystemExit(main())
