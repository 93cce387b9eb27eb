"""One object of every kind that can be pickled, and the script that stores them with the values that they give.

To store a new format N, run `python tests/stored/samples.py N`. Never write the files of an earlier format again,
except with the code that released it: `PYTHONPATH=<that checkout> python tests/stored/samples.py N`. Format 1 is
commit c79d2e6, format 2 is commit 0c5654a, and format 3 is commit bfe3a74. So this file uses only public names.
"""

import copy
import pickle
import sys
import zlib
from pathlib import Path

import numpy as np
import scipy.sparse
import scipy.special
import torch
from torch import nn

import portalazy
import portalazy.numpy as on_numpy
import portalazy.torch as on_torch
from portalazy import masks
from portalazy.numpy.cluster import from_matrix

X, Y, B = np.linspace(0, 1, 8).reshape(4, 2), np.linspace(0.2, 1.5, 8).reshape(4, 2), np.arange(1.0, 5.0)[:, None]
PAIRS, HALVES = np.arange(1.0, 17.0).reshape(4, 4), np.array([[0, 2], [2, 4]])
EDGES, ORDER = np.array([[0, 1, 3, 3, 2], [1, 0, 2, 3, 2]]), np.array([3, 0, 2])
ALIASES = ["x = Vi(2)", "y = Vj(2)", "b = Vj(1)"]
GAUSSIAN = "Exp(-SqDist(x, y)) * b"


def kernel(library, x, y):
    return (-library.Vi(x).sqdist(library.Vj(y))).exp()


def patterns():
    band, labels = masks.band(0, 1), np.array([1, 0, 1, 2])
    blocks = masks.blocks(HALVES, HALVES, np.tri(2) > 0)
    sparse = scipy.sparse.coo_array((np.ones(5), tuple(EDGES)), (4, 4))
    transposed = kernel(on_numpy, X, Y)
    transposed.ranges = band
    return {
        "band": band,
        "causal": masks.causal(),
        "blocks": blocks,
        "segments": masks.segments(labels, labels[::-1].copy()),
        "radius": masks.radius(X, Y, 0.6),
        "stack": masks.stack([band, blocks, band]),
        "combination": (~band & blocks) | (masks.causal() & sparse) | from_matrix(HALVES, HALVES, np.eye(2) < 1),
        "transposed": transposed.t().ranges,
    }


def routines(library, array):
    """Each is called with (X, Y, B), or with as many of them as it takes."""
    x, b, waiting = array(X), array(B), (-library.Vi(0, 2).sqdist(library.Vj(1, 2))).exp()
    square = (-library.Vi(0, 2).sqdist(library.Vj(x))).exp()
    ranges = tuple(map(array, from_matrix(HALVES, HALVES, np.tri(2) > 0)))
    return {
        "routine 3 sum": (waiting * library.Vj(2, 1)).sum(dim=1, ranges=ranges),
        "routine 3 weights": waiting.logsumexp(dim=0, weight=library.Vj(2, 1)),
        "routine 2 top k": waiting.Kmin(2, dim=1),
        "routine 2 matmul": waiting @ b,
        "routine 2 rmatmul": waiting.__rmatmul__(b.T),
        "routine 1 solve": square.solve(library.Vi(b), alpha=1.0, eps=1e-12),
        "routine 1 solve for": (square * library.Vj(1, 1)).solve(library.Vi(b), library.Vj(1, 1), alpha=2.0, eps=1e-12),
        "routine 0 later": kernel(library, x, array(Y)).sum(dim=1, call=False),
        "routine 3 Genred": library.Genred(GAUSSIAN, ALIASES, axis=1, dtype_acc="float64"),
        "routine 3 formula2": library.Genred("Exp(-SqDist(x, y))", ALIASES, "LogSumExp", 0, formula2="b"),
        "routine 2 generic": library.generic_argkmin("Exp(-SqDist(x, y))", "a = Vi(2)", *ALIASES[:2]),
        "KernelSolve": library.KernelSolve(GAUSSIAN, ALIASES, "b", axis=1),
    }


def numpy_samples():
    Vi, Vj, Vij, Pm = on_numpy.Vi, on_numpy.Vj, on_numpy.Vij, on_numpy.Pm
    K, x_i, y_j, scale = kernel(on_numpy, portalazy.resident(X), Y), Vi(X), Vj(Y), Pm(0.5)
    sparse = scipy.sparse.csr_array((np.arange(1.0, 6.0), tuple(EDGES)), (4, 4))
    listed = Vij(np.arange(1.0, 6.0), indices=EDGES, shape=(4, 4))
    with_ranges, named = copy.copy(K), copy.copy(K)
    with_ranges.ranges = from_matrix(HALVES, HALVES, np.tri(2) > 0)
    named.backend, named.label = "CPU", "a user's attribute"
    operations = [
        (x_i.sqdist(y_j) * scale).sin() + x_i.softdtw_sqdist(y_j, 1.0).grad(x_i, 1).norm2(),
        x_i.concat(y_j).keops_kron(y_j.concat(x_i), (2, 2), (2, 2))[1:4].max(-1),
        portalazy.lookup(PAIRS.T[::2], x_i.argmax(-1), Vj(np.array([[3], [-1], [0], [1]]))),
        Vi(np.arange(4)[:, None]) % Vj(np.array([[3], [2], [-2], [5]])) * Pm(PAIRS[0], placement="global").sum(-1),
    ]
    return {
        "kernel": K,
        "attributes": named,
        "with variables": [on_numpy.LazyTensor.cat(operations), x_i, scale],
        "complex": Vi(B + 1j) * Vj(B),
        "pair values": Vij(PAIRS).t() * Vij(sparse) + listed,
        "sliced pair values": (Vij(PAIRS).t() * Vij(sparse) + listed)[ORDER, :][:, 1:],
        "dense mask and condition": K.masked(PAIRS % 3 > 0).masked(x_i[0] < 0.8).t(),
        "sparse mask": K.masked(sparse).t(),
        "sliced mask": K.masked(masks.causal())[ORDER, :][:, ::2],
        "ranges": with_ranges.t(),
        "product": K @ K.t() @ K,
        "placeholders": (-Vi(0, 2).sqdist(Vj(1, 2))).exp(),
        "explanation": K.explain("sum", dim=1),
        **{f"pattern {name}": pattern for name, pattern in patterns().items()},
        **routines(on_numpy, np.array),
    }


def operator_samples():
    """The kinds that formats 1 and 2 do not have."""
    K = kernel(on_numpy, X, Y)
    return {
        "operator sum": K @ K.t() - 0.5 * K,
        "operator block": portalazy.block([[K[:2, :], None], [K[2:, :], B[:2]]]),
    }


def function_samples():
    """Operations that came with format 4."""
    x_i, y_j, codes = on_numpy.Vi(X), on_numpy.Vj(Y), np.array([[1], [2**63 + 6], [2**64 - 1], [77]], "uint64")
    special = (x_i + y_j).erfc() + (x_i + y_j).digamma().cumsum() + scipy.special.j1(x_i * y_j)
    a_i, b_j = on_numpy.Vi(codes), on_numpy.Vj(codes.astype("uint8"))
    return {"special functions": special.grad(x_i, y_j), "bits": (a_i ^ ~b_j << 3).bitwise_count() + (a_i >> 60)}


def attention_samples():
    """Random numbers and the masks that came with format 4."""
    K, labels = kernel(on_numpy, X, Y), np.array([[1, 1, 0, 0], [0, 1, 0, 1]])
    return {
        "random": (K.dropout(0.25, generator=0) + K.randn_like(generator=1)).t(),
        "pattern of a cache": masks.causal(1) & masks.segments(labels),
        "pattern with booleans": masks.band(0) | np.broadcast_to(B.T > 2, (4, 4)),
    }


def pykeops_samples():
    portalazy.install_as_pykeops()
    from pykeops.numpy import Genred, LazyTensor

    K = (-LazyTensor(X[:, None]).sqdist(LazyTensor(Y[None]))).exp()
    return {"pykeops": K, "routine 3 pykeops": Genred(GAUSSIAN, ALIASES, axis=1)}


def torch_samples():
    Vi, Vj, Vij = on_torch.Vi, on_torch.Vj, on_torch.Vij
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    K, edges, entries = kernel(on_torch, x, portalazy.resident(y)), torch.tensor(EDGES), torch.arange(1.0, 6.0).double()
    sparse = torch.sparse_coo_tensor(edges, entries, (4, 4), check_invariants=True)
    torch.manual_seed(0)
    network, table = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.Linear(3, 1)).double(), nn.Embedding(4, 1).double()
    module = nn.Module()
    module.x, module.kernel, module.mask = nn.Parameter(x.detach()), K, masks.radius(x, y, torch.tensor(0.6))
    return {
        "kernel": K,
        "halves": Vi(x.detach().half()) | Vj(y.bfloat16()),
        "complex": Vi(torch.tensor(B + 1j)) * Vj(torch.tensor(B)),
        "network": network(Vi(x) - Vj(y)) * table(Vj(torch.tensor([[3], [0], [0], [1]]))),
        "one point": on_torch.LazyTensor(y[:1, None, :]),
        "sparse": Vij(sparse) + Vij(sparse.coalesce().to_sparse_csr()).t() + Vij(entries, indices=edges, shape=(4, 4)),
        "sliced": K.masked(sparse)[torch.tensor(ORDER), :],
        "product": K @ K.t(),
        "module": module,
        **routines(on_torch, torch.tensor),
    }


def results(name, sample, library):
    """What a sample computes, as a list of arrays. On torch, a gradient is among them."""
    array = np.array if library is on_numpy else lambda values: torch.tensor(values, requires_grad=True)
    x, y, b = map(array, (X, Y, B))
    if name.startswith("pattern"):
        found = [kernel(library, x, y).masked(sample).dense()]
    elif name.startswith("routine"):
        found = [sample(*(x, y, b)[: int(name.split()[1])])]
    elif name.startswith("operator"):
        found = [sample.dense()]
    elif name == "KernelSolve":
        found = [sample(x, x, b, alpha=1.0, eps=1e-12)]
    elif name == "placeholders":
        found = [sample.sum(dim=1)(x, y)]
    elif name == "explanation":
        found = [zlib.crc32(f"{sample.device} {sample.source} {sample}".encode()), sample.plan.tile]
    elif name == "with variables":
        formula, x_i, scale = sample
        found = [library.LazyTensor.cat([formula, formula[0].grad(x_i, 1), formula[0].grad(scale, 1)]).dense()]
    elif name == "module":
        found = [sample.kernel.masked(sample.mask).dense(), sample.x]
    elif name in ("kernel", "product"):
        found = [sample @ b]
    else:
        found = [sample.dense(), *(sample.ranges or ())]
    if library is on_torch and name in ("kernel", "product", "routine 3 Genred", "routine 3 sum"):
        found += torch.autograd.grad(found[0].square().sum(), b)
    return [np.array(each.tolist() if isinstance(each, torch.Tensor) else each) for each in found]


def with_results(samples, library):
    """Each sample is used before it is stored, so it holds whatever it caches."""
    return {name: (sample, results(name, sample, library)) for name, sample in samples.items()}


if __name__ == "__main__":
    version, folder = int(sys.argv[1]), Path(__file__).parent
    # Protocols 0 and 1 rebuild objects in another way than the later ones, and `torch.save` uses 2.
    samples = numpy_samples() | pykeops_samples() | (operator_samples() if version >= 3 else {})
    samples |= function_samples() | attention_samples() if version >= 4 else {}
    stream = pickle.dumps(with_results(samples, on_numpy), 1 if version == 1 else 4)
    (folder / f"numpy_{version}.pickle").write_bytes(stream)
    torch.save(with_results(torch_samples(), on_torch), folder / f"torch_{version}.pt")
