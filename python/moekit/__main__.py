from moekit._cli import main

raise SystemExit(main())
