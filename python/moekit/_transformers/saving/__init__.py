"""Saving a packed model, in the layout that other tools know for its formats."""
