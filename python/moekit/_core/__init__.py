"""What every array library shares: the table of operations, eager calls and gradient rules."""

from moekit import _native as native

__all__ = ["native"]
