import torch
from tensordict import TensorDict

import batchwire as bw
from tests.distributed.spmd import on_ranks


@on_ranks(2)
def test_a_call_costs_one_graph_break_and_no_recompile(rank, world_size):
    def compiled(step):
        graphs = []
        torch.compiler.reset()
        function = torch.compile(step, backend=lambda graph, inputs: graphs.append(graph) or graph)
        for turn in range(4):
            x = torch.full((2, 3), 1.0 + rank + turn)
            with torch.compiler.set_stance("fail_on_recompile" if turn else "default"):
                torch.testing.assert_close(function(x), step(x))
        return len(graphs)

    operations = [bw.td_all_gather, bw.td_all_reduce, bw.td_broadcast, bw.td_scatter]
    for operation in [*operations, bw.td_reduce_scatter, bw.td_all_to_all]:
        assert compiled(lambda x, operation=operation: operation({"x": x * 2})["x"] + 1) == 2
    assert compiled(lambda x: bw.td_all_gather(TensorDict({"x": x * 2}, [2]), mode="cat")["x"].sum() + x) == 2

    def overlapping(x):
        handle = bw.td_all_reduce(x * 2, async_op=True)
        other = x.sin()
        return other + handle.wait()

    assert compiled(overlapping) == 3

    def balancing(x):
        balanced, restore = bw.td_balance(x * 2, [1, 2 + rank])
        return restore(balanced + 1) * 3

    def sending(x):
        handle = bw.td_send(x * 2, 1 - rank, async_op=True)
        received = bw.td_recv(1 - rank) + x
        handle.wait()
        return received

    def in_place(x):
        doubled = x * 2
        return bw.td_all_reduce(doubled, out=doubled) + 1

    assert [compiled(step) for step in (balancing, sending, in_place)] == [3, 2, 2]
    assert compiled(lambda x: bw.micro_batches(x * 2, [1, 1], 2)[0][0] + 1) == 2
