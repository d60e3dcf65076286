"""Whole numbers of blocks, tiles and words."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return count + -count % size
