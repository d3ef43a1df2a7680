from moekit._cli.main import main

raise SystemExit(main())
