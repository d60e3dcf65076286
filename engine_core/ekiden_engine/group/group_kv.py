"""A group's KV as links see it: rank to rank between groups of one size, and otherwise as one whole pool."""

from typing import cast

import numpy as np

from ekiden_engine.group.leader import Group
from ekiden_engine.group.messages import KvAnswer, KvCommand, PullBlocks, Read, Tidy, Write
from ekiden_engine.group.rank_kv import RankKv
from ekiden_transport.kv.link import KvLink, Pull
from ekiden_transport.kv.pool import Completion, Done, KvPool


class GroupPool:
    """The pools of all the ranks, as one `KvPool`.

    Its blocks have each KV head once, as those of a lone engine do. So groups of any size can exchange them. If the
    layers' heads are not all alike, a block is each rank's in turn, and counts as one layer with a head for each rank.
    """

    def __init__(self, group: Group, own: KvPool, num_layers: int, num_kv_heads: int) -> None:
        self.own = RankKv(own)
        self.sources = [self.own.source, *group.allocate(own.num_blocks)]
        self._group = group
        self._num_layers = num_layers
        self._num_kv_heads = num_kv_heads
        self._heads_per_rank = max(1, num_kv_heads // group.size)
        self._first_heads = [rank * num_kv_heads // group.size for rank in range(group.size)]
        self.num_blocks = own.num_blocks
        self.block_bytes = own.block_bytes // self._heads_per_rank * num_kv_heads

    def carry_out(self, commands: list[KvCommand]) -> list[KvAnswer]:
        """Have each rank carry out its own command, and return their answers."""
        return self._group.move_kv(commands, self.own.carry_out)

    def read(self, block_ids: list[int]) -> tuple[memoryview, Completion]:
        """The bytes of these blocks, with the ranks' heads joined in each layer."""
        shares = self.carry_out([Read(block_ids)] * self._group.size)
        by_head = dict(zip(self._first_heads, shares, strict=True))  # Ranks that have the same head count once.
        parts = [np.frombuffer(cast(bytes, data), np.uint8).reshape(self._num_layers, -1) for data in by_head.values()]
        return np.concatenate(parts, 1).reshape(-1).data, Done()

    def write(self, block_ids: list[int], data: memoryview) -> Completion:
        """Fill these blocks, giving each rank its own heads."""
        whole = np.frombuffer(data, np.uint8).reshape(self._num_layers, self._num_kv_heads, -1)
        self.carry_out(
            [Write(block_ids, whole[:, at : at + self._heads_per_rank].tobytes()) for at in self._first_heads]
        )
        return Done()

    def make_resident(self, block_ids: list[int]) -> bool:
        """A group takes its page faults as it copies, so this does nothing."""
        return False

    def rank_links(self) -> list[KvLink]:
        """The link that copies from rank to rank, if every rank can be reached within the host."""
        return [_RankToRankLink(self)] if all(self.sources) else []


class _RankToRankLink(KvLink):
    """Each rank pulls its share from the same rank of the sender. Its source is theirs, one to a line."""

    def __init__(self, pool: GroupPool) -> None:
        super().__init__()
        assert pool.own.link is not None
        self.name = f"{pool.own.link.name}-x{len(pool.sources)}"
        self.max_pull_bytes = pool.own.link.max_pull_bytes
        self._pool = pool

    @property
    def source(self) -> str:
        return "\n".join(map(str, self._pool.sources))

    def reaches(self, source: str) -> bool:
        return all(self._pool.carry_out([PullBlocks(each, [], []) for each in source.split("\n")]))

    def tidy(self) -> None:
        self._pool.carry_out([Tidy()] * len(self._pool.sources))

    def start(self, pull: Pull) -> None:
        blocks = pull.source_block_ids, pull.target_block_ids
        pull.on_done(all(self._pool.carry_out([PullBlocks(each, *blocks) for each in pull.source.split("\n")])))
