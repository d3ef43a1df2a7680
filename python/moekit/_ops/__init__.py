"""The public operations: typed functions over the table."""
