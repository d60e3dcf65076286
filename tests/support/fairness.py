"""Checks each plan of a scheduler for both halves of fair admission, by brute force."""

import itertools
from collections import Counter

from ekiden_engine.scheduling import admission


def audit_admission(engine):
    """From now on, no sequence may block one that fits, or be kept out by less urgent ones beyond their grace."""
    scheduler, info = engine._scheduler, engine.info
    pool, plan_step = scheduler.pool, scheduler.plan
    steps_kept_out = Counter()

    def fits(sequence, without=(), released=(), num_spare_blocks=0):
        freed = Counter(itertools.chain(*released, *(each.held_block_ids for each in without)))
        held = {block_id for block_id in range(pool.num_blocks) if pool.num_holders(block_id) > freed[block_id]}
        match = scheduler.cache.match(sequence)
        shared = held.intersection(match.kept_ids)
        num_blocks = len(held) + scheduler.cache.num_blocks(sequence, match) - len(shared) + num_spare_blocks
        num_slots = sum(1 + len(each.forks) for each in [*scheduler.running, sequence] if each not in without)
        return num_blocks <= pool.num_blocks and num_slots <= info.max_num_seqs

    def is_kept_out(sequence):
        less_urgent = [each for each in scheduler.running if sequence < each]
        released = [block_ids for step in scheduler._in_flight for block_ids in step.released]
        return not fits(sequence) and fits(sequence, less_urgent, released)

    def fits_to_its_end(sequence):
        num_choices = len(scheduler.running) + 1 + len(sequence.forks)
        growth = num_choices * (sequence.max_len - sequence.num_tokens)
        return fits(sequence, num_spare_blocks=growth // info.block_size)

    def plan():
        num_preemptions = scheduler.counters.preemptions
        was_kept_out = [head for head in scheduler.waiting[:1] if is_kept_out(head)]
        step = plan_step()
        has_preempted = scheduler.counters.preemptions > num_preemptions
        for head in was_kept_out:
            steps_kept_out[head] += not has_preempted
            assert steps_kept_out[head] <= admission.GRACE_STEPS, "it is starved"
        for sequence in scheduler.running:
            del steps_kept_out[sequence]

        prefills = [row for each in scheduler._in_flight for row in each.rows if not row.is_decode]
        if not (has_preempted or prefills or step.num_tokens == info.max_num_batched_tokens) and scheduler.waiting:
            head, *others = scheduler.waiting
            assert not fits(head)
            assert is_kept_out(head) or not any(map(fits_to_its_end, others)), "it blocks one that fits"
        return step

    scheduler.plan = plan
