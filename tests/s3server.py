"""A real S3 server for the tests: SeaweedFS, on loopback, with made-up credentials.

`python -m tests.s3server COMMAND...` runs a command beside one server, which all its test processes then share.
A new server holds up a write for some 13 seconds.
"""

import contextlib
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ENDPOINT_VARIABLE = "BATCHWIRE_TEST_S3"
KEY, SECRET, BUCKET = "made-up-key", "made-up-secret", "datasets"
MISSING = "needs SeaweedFS: put `weed` on PATH, or let .ci/run install it"
LOOPBACK = "127.0.0.1"


def program():
    return shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[1] / ".seaweedfs" / "bin")


def options(endpoint):
    """The `storage_options` for a server."""
    return {"endpoint_url": endpoint, "key": KEY, "secret": SECRET, "client_kwargs": {"region_name": "us-east-1"}}


@contextlib.contextmanager
def running(address=LOOPBACK):
    """Yields the endpoint. Only the S3 gateway listens on `address`, which is for a private network namespace."""
    import s3fs  # Here, so that the other tests run without it.

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    ports = _free_ports(["master", "volume", "filer", "s3"])
    with tempfile.TemporaryDirectory(prefix="seaweedfs-") as folder:
        identity = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
        Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = {
            **ports,
            "dir": ".",
            "ip": LOOPBACK,
            "ip.bind": LOOPBACK,
            "master.peers": "none",
            "master.telemetry": "false",
            "volume.max": 8,
            "s3": "true",
            "s3.config": "s3.json",
            "s3.ip.bind": address,
            "s3.port.iceberg": 0,
        }
        log = Path(folder, "log")
        with log.open("w") as output:
            command = [program(), "server", *(f"-{name}={value}" for name, value in flags.items())]
            server = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output)
        try:
            _wait_until_listening(server, (address, ports["s3.port"]), log)
            endpoint = f"http://{address}:{ports['s3.port']}"
            s3fs.S3FileSystem(**options(endpoint)).mkdir(BUCKET)
            yield endpoint
        finally:
            server.kill()  # Asked politely, it takes ten seconds.
            server.wait()
            for name, port in ports.items():
                stem = name.replace(".port", "").replace(".", "-")
                Path(f"/tmp/seaweedfs-{stem}-{port}.sock").unlink(missing_ok=True)


def _free_ports(services):
    """Below those that the system hands out, so that no connection takes one before the server does."""
    ports = {}
    with contextlib.ExitStack() as stack:
        for service in services:
            while f"{service}.port" not in ports:
                port = 12_000 + secrets.randbelow(10_000)
                with contextlib.suppress(OSError):
                    for own in (port, port + 10_000):
                        stack.enter_context(socket.create_server((LOOPBACK, own)))
                    ports |= {f"{service}.port": port, f"{service}.port.grpc": port + 10_000}
    return ports


def _wait_until_listening(server, address, log):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection(address):
            return
        time.sleep(0.1)
    raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-3000:]}")


if __name__ == "__main__":
    if not program():
        sys.exit(MISSING)
    with running() as endpoint:
        sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, ENDPOINT_VARIABLE: endpoint}))
