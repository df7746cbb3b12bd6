"""A real Redis on a socket of its own."""

import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support.components import need


class Redis:
    def __init__(self, folder):
        self.socket, self.process = Path(folder, "socket"), None
        self.url = f"unix://{self.socket}"

    def start(self):
        command = [need("redis-server"), "--port", "0", "--unixsocket", self.socket, "--save", ""]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, cwd=self.socket.parent)
        while True:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(self.socket)) == 0:
                    return
            assert self.process.poll() is None
            time.sleep(0.005)

    def stop(self):
        self.process.kill()
        self.process.wait()


@contextmanager
def running_redis():
    with tempfile.TemporaryDirectory() as folder:  # the path of a socket must be short
        redis = Redis(folder)
        redis.start()
        try:
            yield redis
        finally:
            redis.stop()
