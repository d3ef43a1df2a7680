VERSION: str
CPU_VARIANT: str
MOEKIT_MAX_EXPERTS: int
MOEKIT_MAX_TOP_K: int
MOEKIT_MAX_ROWS: int

class LayoutError(ValueError): ...
