"""Other libraries' MoE functions, and moekit's experts for their models."""
