"""`moekit bench`."""
