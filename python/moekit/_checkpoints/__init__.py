"""Loading checkpoints so that their experts stay quantised."""
