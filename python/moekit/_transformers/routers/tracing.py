"""A name that is stored in models which 0.1.0 saved whole."""


class Constants:
    """What a block's trace relied on. Loading drops it, and the block is traced again."""
