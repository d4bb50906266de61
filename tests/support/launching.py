"""Starts processes cheaply: each is a fork of one server that has imported everything."""

import multiprocessing
import os
import pickle
import socket
import time
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil

DEADLINE = 180  # seconds; only a hang comes near it
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preloading"])
_NUMBERS = count()


class Job:
    """`function(*args)` in a process of its own."""

    def __init__(self, function, *args, folder=".", **env):
        self._log = Path(folder, f"job-{next(_NUMBERS)}.log").resolve()
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        env = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""} | env
        self._process = _FORKS.Process(target=_run, args=(function, args, env, self._log))
        self._process.start()

    def wait(self):
        """The exit status; minus its number if a signal ended it."""
        self._process.join(DEADLINE)
        assert self._process.exitcode is not None, f"It hangs:\n{self.output}"
        return self._process.exitcode

    def result(self):
        assert self.wait() == 0, self.output
        return pickle.loads(self._log.with_suffix(".result").read_bytes())

    def signal_when(self, path, number):
        until = time.monotonic() + DEADLINE
        while not Path(path).exists():
            assert self._process.is_alive() and time.monotonic() < until, self.output
            time.sleep(0.02)
        os.kill(self._process.pid, number)

    @property
    def output(self):
        return self._log.read_text()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for process in [*psutil.Process(self._process.pid).children(recursive=True), self._process]:
                    process.kill()


def _run(function, args, env, log):
    os.chdir(log.parent)
    os.environ.update({name: str(value) for name, value in env.items()})
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    log.with_suffix(".result").write_bytes(pickle.dumps(function(*args)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def ranks(size, function, *args, folder="."):
    """One job per rank, in the environment that a launcher gives it."""
    env = {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    jobs = [Job(function, *args, folder=folder, RANK=rank, LOCAL_RANK=rank, **env) for rank in range(size)]
    try:
        yield jobs
    finally:
        for job in jobs:
            job.__exit__()


def torchrun(*words):
    from torch.distributed.run import main

    main(["--master_addr", "127.0.0.1", "--master_port", str(free_port()), *map(str, words)])


def accelerate_launch(*words):
    from accelerate.commands.launch import launch_command, launch_command_parser

    address = ["--main_process_port", str(free_port())]  # a later one overrides it
    launch_command(launch_command_parser().parse_args([*address, *map(str, words)]))
