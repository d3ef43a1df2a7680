"""The transformers integration behind `moekit.patch`."""
