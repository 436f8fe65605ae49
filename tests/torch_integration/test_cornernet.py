"""The example, alone and under DistributedDataParallel."""

import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from compiling import assert_same, compiled
from processes import run

from examples import cornernet

RANKS = 2
WIDTH = 80  # over 1 MiB of weights: two buckets, at whose border dynamo splits the graph


def test_the_example_learns_to_find_corners():
    model = cornernet.CornerNet()
    cornernet.train(model, steps=60)
    assert cornernet.accuracy(compiled(model.eval(), freeze=True)) > 0.8


def gradients(model, rank):
    torch.manual_seed(rank)
    images, corners = cornernet.diamonds(2)
    model.zero_grad()
    torch.nn.functional.cross_entropy(model(images), corners).backward()
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def test_two_ranks_average_their_gradients(tmp_path, pytestconfig):
    def start(rank):
        path = f"{pytestconfig.rootpath}:{pytestconfig.rootpath / 'tests'}"
        loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        run(
            sys.executable,
            __file__,
            str(rank),
            tmp_path,
            PYTHONPATH=path,
            OMP_NUM_THREADS="1",
            **loopback,
        )
        return torch.load(tmp_path / f"{rank}.pt")

    with ThreadPoolExecutor(RANKS) as pool:
        results = list(pool.map(start, range(RANKS)))
    model = cornernet.CornerNet(WIDTH)
    expected = sum(gradients(model, rank) for rank in range(RANKS)) / RANKS
    assert_same(results, [[expected, expected]] * RANKS, share=1e-4)


def step_as(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=RANKS
    )
    torch.manual_seed(rank)  # rank 0's weights go to the others
    model = torch.nn.parallel.DistributedDataParallel(cornernet.CornerNet(WIDTH), bucket_cap_mb=1)
    torch.save([gradients(each, rank) for each in (model, compiled(model))], f"{folder}/{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    step_as(int(sys.argv[1]), sys.argv[2])
