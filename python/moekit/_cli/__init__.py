"""The `moekit` command."""
