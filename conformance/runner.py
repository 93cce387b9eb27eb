"""Runs cases on several threads, since most of their time is spent waiting for compilers."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from portalazy.backends.cpu import threads
from portalazy.backends.interface import Backend
from portalazy.conformance import checks, far_fields
from portalazy.conformance.cases import Case
from portalazy.conformance.far_fields import FarCase
from portalazy.conformance.outcomes import Outcome

# Beyond this, threads only queue for Python's lock.
_MOST_THREADS = 8


def tensor_device(backend: Backend) -> torch.device:
    """Where a device's test tensors live: on the same GPU for `cuda:N` if torch can use it, and otherwise on the host.

    ROCm builds of torch have no `version.cuda`.
    """
    in_place = backend.name.startswith("cuda:") and torch.version.cuda and torch.cuda.is_available()
    return torch.device(backend.name if in_place else "cpu")


def _check(case: Case | FarCase, backend: Backend) -> Outcome:
    device = tensor_device(backend)
    return far_fields.check(case, backend, device) if isinstance(case, FarCase) else checks.check(case, backend, device)


def run_cases(work: Sequence[tuple[Case | FarCase, Backend]]) -> Iterator[Outcome]:
    """The outcomes, in the order of `work`."""
    pool = ThreadPoolExecutor(min(threads.allowed_cores(), _MOST_THREADS))
    torch_threads = torch.get_num_threads()
    # The references are small, and torch's idle threads would spin on the cores that the compilers need.
    torch.set_num_threads(1)
    try:
        futures = [pool.submit(_check, case, backend) for case, backend in work]
        for future in futures:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(torch_threads)
