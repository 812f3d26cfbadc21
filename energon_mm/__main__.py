from energon_mm.cli import main

raise SystemExit(main())
