import os
import time

import pytest
import torch
import torch.distributed as dist


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return dist.get_rank(), total.item(), os.getpid()


def test_ranks_form_a_default_group_in_reused_processes(ranks):
    three, two = ranks.run(3, sum_of_ranks), ranks.run(2, sum_of_ranks)
    assert [result[:2] for result in three] == [(0, 3), (1, 3), (2, 3)]
    assert two == [(0, 1, three[0][2]), (1, 1, three[1][2])]


def fail_while_the_others_wait():
    if dist.get_rank() == 1:
        raise KeyError("lost")
    dist.barrier()


def test_one_ranks_exception_reaches_the_test(ranks):
    with pytest.raises(KeyError, match="On rank 1 of 2"):
        ranks.run(2, fail_while_the_others_wait)
    assert [total for _, total, _ in ranks.run(2, sum_of_ranks)] == [1, 1]


def test_a_stuck_rank_times_out(ranks):
    with pytest.raises(TimeoutError, match=r"ranks \[0\]"):
        ranks.run(1, time.sleep, 60, timeout=0.2)
