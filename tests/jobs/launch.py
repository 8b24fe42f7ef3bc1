"""Runs a script as two TensorFlow workers. Start it under `unshare -rn`: they listen everywhere."""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import time

SET_FLAGS, UP_AND_RUNNING = 0x8914, 0x41

assert [name for _, name in socket.if_nameindex()] == ["lo"], "other interfaces are in reach"
fcntl.ioctl(socket.socket(), SET_FLAGS, struct.pack("16sH14x", b"lo", UP_AND_RUNNING))
if sys.argv[1:]:
    cluster = {"worker": ["127.0.0.1:20001", "127.0.0.1:20002"]}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = {**os.environ, "TF_CONFIG": config, "no_proxy": "127.0.0.1"}
        if index:  # an older processor, which rounds differently
            environment |= {"NUMBA_CPU_NAME": "generic", "OPENBLAS_CORETYPE": "Nehalem"}
        workers.append(subprocess.Popen([sys.executable, *sys.argv[1:]], env=environment))
    deadline = time.monotonic() + 300
    try:
        print(json.dumps([worker.wait(deadline - time.monotonic()) for worker in workers]))
    finally:
        for worker in workers:
            worker.kill()
