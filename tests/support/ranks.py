"""Processes in a gloo group over the loopback interface, which stay up and run one test function after another."""

import fcntl
import gc
import multiprocessing
import os
import socket
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist

import portalazy
from portalazy.backends.cpu import CpuBackend

# A server imports these once, and each process is a fork of it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["pytest", "portalazy.torch", "torch._dynamo"])
# gloo waits for longer than a test does, so that a rank which hangs until it times out fails the test.
PATIENCE, GLOO_TIMEOUT = 240, timedelta(seconds=1000)


def set_up_rank(lock):
    """Set up a new rank. All ranks need a kernel at the same moment: with the file `lock`, one compiles it for all."""
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    gc.freeze()  # A collection would copy every page of the server's.
    torch.set_num_threads(1)
    portalazy.use("cpu")
    unlocked = CpuBackend.compile

    def compile(backend, source):
        with open(lock, "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return unlocked(backend, source)

    CpuBackend.compile = compile


def _serve(rank, size, store, pipe):
    set_up_rank(f"{store}.lock")
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size, timeout=GLOO_TIMEOUT)
    while True:
        function, arguments = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((function(*arguments), None))
        except BaseException:
            pipe.send((None, f"On rank {rank}: {traceback.format_exc()}"))


class Ranks:
    def __init__(self, size, store):
        self.processes, self._pipes = [], []
        for rank in range(size):
            ours, theirs = PROCESSES.Pipe()
            self.processes.append(PROCESSES.Process(target=_serve, args=(rank, size, store, theirs), daemon=True))
            self.processes[-1].start()
            theirs.close()
            self._pipes.append(ours)

    def run(self, function, *arguments):
        """Run the function on every rank. Returns each one's result, or "dead".

        After a failure the ranks are out of step, so they are ended.
        """
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        while waiting := [pipe for pipe in self._pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, PATIENCE)
            try:
                result, failure = ready[0].recv() if ready else (None, "A rank hangs.")
            except EOFError:
                result, failure = "dead", None
            if failure:
                self.close()
                raise AssertionError(failure)
            results[ready[0]] = result
        return [results[pipe] for pipe in self._pipes]

    @property
    def are_alive(self):
        return all(process.is_alive() for process in self.processes)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
