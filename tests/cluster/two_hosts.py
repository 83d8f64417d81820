"""Packs to S3 and trains from it on two hosts, loses one, and checks that each sample counted once in each epoch.

Run `python -m tests.cluster.two_hosts` as root on Linux, with iproute2 and SeaweedFS. The hosts and the store are
network namespaces, with no route to anywhere else, which this script makes and removes.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import s3fs
import torch

import batchwire as bw
from tests import s3server
from tests.cluster import job

STORE_ADDRESS, HOST_ADDRESSES = "10.77.0.1", ("10.77.0.10", "10.77.0.11")
RANKS_PER_HOST = 2
LOST_AT_STEP = 114
"""In the second epoch, between two checkpoints."""
PATIENCE = 600


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, stdout=subprocess.PIPE, text=True).stdout


def kill_all_in(namespace):
    for pid in ip(f"netns pids {namespace}").split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


@contextlib.contextmanager
def network():
    """Yields the names of the namespaces: the store's, which also holds the switch, and the hosts'."""
    store, *hosts = names = [f"batchwire-{os.getpid()}-{name}" for name in ("store", "host0", "host1")]
    with contextlib.ExitStack() as stack:
        for name in names:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
            stack.callback(kill_all_in, name)
            ip(f"-n {name} link set lo up")
        ip(f"-n {store} link add switch up type bridge")
        ip(f"-n {store} address add {STORE_ADDRESS}/24 dev switch")
        for index, (host, address) in enumerate(zip(hosts, HOST_ADDRESSES, strict=True)):
            ip(f"-n {store} link add port{index} type veth peer name eth0 netns {host}")
            ip(f"-n {store} link set port{index} master switch up")
            ip(f"-n {host} address add {address}/24 dev eth0")
            ip(f"-n {host} link set eth0 up")
        yield names


def check(holds, claim):
    print(f"{'ok' if holds else 'FAILED':6} {claim}", flush=True)
    if not holds:
        sys.exit(1)


class Cluster:
    def __init__(self, hosts, endpoint, folder):
        self.hosts, self._endpoint, self._port = hosts, endpoint, 29500
        self._disks = [folder / host for host in hosts]
        self.fullest_cache = 0
        for disk in self._disks:
            disk.mkdir()

    def launch(self, task, hosts):
        """One torchrun on each of the first `hosts` hosts."""
        self._port += 1
        runs = []
        for index, (host, disk) in enumerate(zip(self.hosts[:hosts], self._disks, strict=False)):
            torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS_PER_HOST}"]
            torchrun += [f"--nnodes={hosts}", f"--node-rank={index}", f"--local-addr={HOST_ADDRESSES[index]}"]
            torchrun += [f"--master-addr={HOST_ADDRESSES[0]}", f"--master-port={self._port}"]
            command = ["ip", "netns", "exec", host, *torchrun, "-m", job.__name__, task, self._endpoint, disk]
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "eth0", "OMP_NUM_THREADS": "1"}
            with (disk / "output").open("w") as output:
                runs.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        return runs

    def watch(self, runs, until=lambda: False):
        """Waits for the runs to end, or for a condition, and returns their exit codes."""
        deadline = time.monotonic() + PATIENCE
        while None in (codes := [run.poll() for run in runs]) and not until() and time.monotonic() < deadline:
            self.fullest_cache = max(self.fullest_cache, *map(_cached_bytes, self._disks))
            time.sleep(0.02)
        return codes

    def expect(self, holds, claim):
        if not holds:
            for disk in self._disks:
                print(f"--- {disk.name}\n{(disk / 'output').read_text()[-6000:]}")
        check(holds, claim)

    def steps(self, world_size):
        """What each rank of a run wrote down, on its own disk, of the steps that it took."""
        logs = [log for disk in self._disks for log in disk.glob(f"steps-*-of-{world_size}.jsonl")]
        return [json.loads(line) for log in logs for line in log.read_text().split("\n")[:-1]]

    def has_reached(self, step):
        log = self._disks[0] / f"steps-0-of-{2 * RANKS_PER_HOST}.jsonl"
        return log.exists() and log.read_bytes().count(b"\n") >= step


def _cached_bytes(disk):
    total = 0
    for path in list(disk.glob("cache/*/*")):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def pack(cluster, options, cache):
    cluster.expect(cluster.watch(cluster.launch("pack", 2)) == [0, 0], "4 ranks on 2 hosts packed to S3")
    bw.verify(job.URL, storage_options=options, progress=False)
    rows, samples = bw.open(job.URL, storage_options=options, cache_dir=cache)[:], job.Blobs()
    expected = torch.utils.data.default_collate([samples[index] for index in range(len(samples))])
    same = all(torch.equal(rows[key], values) for key, values in expected.items())
    check(same, f"the dataset verifies, and has the source's {len(rows):,} samples in order")
    return rows


def lose_a_host(cluster):
    runs = cluster.launch("train", 2)
    codes = cluster.watch(runs, until=lambda: cluster.has_reached(LOST_AT_STEP))
    cluster.expect(
        codes == [None, None] and cluster.has_reached(LOST_AT_STEP), f"4 ranks trained to step {LOST_AT_STEP}"
    )
    ip("link set port1 down")  # First, so that the others hear nothing, as after a power cut.
    kill_all_in(cluster.hosts[1])
    codes = cluster.watch(runs)
    cluster.expect(all(codes), "host 1 was unplugged and killed, and the job on host 0 failed rather than hang")


def run(hosts):
    with tempfile.TemporaryDirectory() as folder, s3server.running(STORE_ADDRESS) as endpoint:
        cluster, options = Cluster(hosts, endpoint, Path(folder)), s3server.options(endpoint)
        files = s3fs.S3FileSystem(**options)
        rows = pack(cluster, options, Path(folder, "cache"))

        lose_a_host(cluster)
        saved = job.load_checkpoint(files)
        step, state = saved["step"], saved["loader"]
        check(
            state["position"] > 0,
            f"the checkpoint is of step {step}, sample {state['position']:,} of epoch {state['epoch']}",
        )
        cluster.expect(cluster.watch(cluster.launch("train", 1)) == [0], "2 ranks on host 0 resumed it and finished")

        # Steps after the checkpoint were lost along with what they did to the model.
        counted = [one for one in cluster.steps(4) if one["step"] <= step] + cluster.steps(2)
        for epoch in range(job.EPOCHS):
            ids = sorted(index for one in counted if one["epoch"] == epoch for index in one["ids"])
            check(ids == list(range(job.SAMPLES)), f"epoch {epoch}: by the ranks' own logs, each sample came once")
        final = job.load_checkpoint(files)
        check(bool((final["seen"] == 1).all()), "so say the counts that td_all_gather collected")
        logits = torch.nn.functional.linear(rows["x"], **final["model"])
        accuracy = (logits.argmax(1) == rows["label"]).float().mean()
        check(accuracy > 0.9, f"the model has learnt: {accuracy:.1%} of the samples are classified right")
        check(
            0 < cluster.fullest_cache <= job.CACHE_LIMIT,
            f"no host's cache was seen above {cluster.fullest_cache:,} bytes: "
            f"the limit is {job.CACHE_LIMIT:,}, and the data has {files.du(job.URL):,}",
        )


def main():
    if sys.argv[1:2] == ["--in-store"]:
        return run(sys.argv[2:])
    if not s3server.program():
        sys.exit(s3server.MISSING)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with network() as (store, *hosts):
        command = ["ip", "netns", "exec", store, sys.executable, "-m", __spec__.name, "--in-store", *hosts]
        sys.exit(subprocess.call(command, env={**os.environ, "no_proxy": "*"}))


if __name__ == "__main__":
    main()
