"""What to write in place of a function or a method of torch, NumPy or SciPy that lazy tensors do not have."""

_DENSE = "For every value, in O(M N) memory, call K.dense()"
_TOTAL = "Reduce it first, as in K.sum(dim=(0, 1)): K.sum() and K.max() go over the vector axis alone, and stay lazy"

_FOR_BOTH = {
    # Values.
    "numpy tolist to_dense todense toarray to_numpy to_tensor evaluate eval compute materialize data values": _DENSE,
    "item backward": _TOTAL,
    "nelement size nbytes": "It stores no values. Its shape is K.shape",
    "allclose isclose equal array_equal": "Reduce the difference, as in (K - L).abs().max(dim=1)",
    "__setitem__ copy_ copyto": "To store the values, assign K.dense()",
    # Some of the pairs.
    "tril": "Write K.masked(portalazy.masks.causal()), or causal(k) to keep the pairs with j <= i + k",
    "triu": "Write K.masked(~portalazy.masks.causal(-1)), or ~causal(k - 1) to keep the pairs with j >= i + k",
    "fill_diagonal setdiag": "To leave out the pairs with i == j, write K.masked(~portalazy.masks.band(0))",
    "masked_select": "To leave pairs out of a reduction, write K.masked(condition)",
    "diag diagonal": "Write K.diagonal()",
    "trace": "Write K.diagonal().sum()",
    "flip fliplr flipud roll narrow": "Choose rows and columns by index, as in K[rows, :][:, cols]",
    "to_sparse_csr to_sparse_coo to_sparse_csc tocsr tocoo tocsc": "Write K.to_sparse(), and convert that",
    # Shapes.
    "view reshape flatten ravel unflatten expand expand_as repeat tile broadcast_to": (
        "Keep matrices flat on the one vector axis. To reshape all the values, call K.dense()"
    ),
    "transpose permute swapaxes moveaxis movedim mT matrix_transpose": "To exchange i and j, use K.t()",
    "adjoint mH H": "Write K.t().conj()",
    "vstack hstack block block_diag": "To join matrices, write portalazy.block([[A, B], [C, D]])",
    # Reductions.
    "topk sort argsort kthvalue partition argpartition knn": (
        "For the extremes over i or j, use K.Kmin, K.Kmax or their arg forms"
    ),
    "count_nonzero": "Write (K != 0).sum(dim=(0, 1)), or dim=1 for each row",
    "nansum nanmean nanmin nanmax nanprod nanmedian nanquantile nanpercentile": (
        "Leave out the NaNs with K.masked(K == K), and reduce that"
    ),
    "ptp aminmax": "Use K.min(dim=(0, 1)) and K.max(dim=(0, 1)), or dim=1 for each row",
    "histogram_bin_edges": "Write K.histogram(bins)[1]",
    "average": "Write K.mean(dim=1), or with weights (K @ w) / w.sum()",
    "unique bincount": "To count the values in ranges, write K.histogram(bins)",
    "matrix_norm": "For the Frobenius norm, write K.abs().square().sum(dim=(0, 1)) ** 0.5",
    # Products.
    "dot inner vdot": "For a matrix product write K @ b, and for the dot product of vectors x | y",
    "einsum mm bmm mv addmm tensordot multi_dot": "Use `@`, or on the vector axis `|`, matvecmult and vecmatmult",
    "matrix_power": "Write K @ K, which is lazy too",
    "outer kron": "Use x.tensorprod(y)",
    "cdist pdist": "Write (x_i - y_j).norm(dim=-1)",
    "solve solve_ex inv inv_ex inverse pinv pinverse lstsq cholesky_solve": (
        "Write K.solve(b, alpha=...) for (K + alpha I)^-1 b"
    ),
}

_FOR_TORCH = {
    "cpu cuda": "It is where its tensors are, so move those. " + _DENSE,
    "requires_grad requires_grad_ grad_fn is_leaf": "Gradients flow from a reduction to the tensors in the formula",
    "gather take index_select": "Index a tensor with lazy indices, as in A[I_i, J_j]",
    "one_hot": "Use labels.one_hot(D)",
    "group_norm instance_norm": "Use nn.LayerNorm, on each part of h.chunk(groups, -1) if need be",
    "conv1d conv2d conv3d": "For a kernel of size 1, use nn.Linear",
    "scaled_dot_product_attention": "Write (q_i | k_j).sumsoftmaxweight(v_j, dim=1)",
    "cross_entropy nll_loss": "Over j, the loss of a row is K.logsumexp(dim=1) less the score of its target",
    "bernoulli bernoulli_": "Write torch.rand_like(K) < K",
    "normal normal_ uniform_ randint_like": "Scale and shift torch.randn_like(K) or torch.rand_like(K)",
    "multinomial": "To draw a column for each row, write (K.log() - (-torch.rand_like(K).log()).log()).argmax(dim=1)",
    "logdet slogdet det": "Write portalazy.torch.as_linear_operator(K).add_jitter(alpha).logdet()",
    "eigh eigvalsh eig eigvals svd svdvals": (
        'For the largest eigenvalues, write portalazy.torch.as_linear_operator(K).diagonalization("lanczos"), or '
        "pass K to scipy.sparse.linalg.eigsh"
    ),
    "cholesky cholesky_ex": (
        "To solve, write K.solve(b). For a root, or to sample, use portalazy.torch.as_linear_operator(K) and its "
        "root_decomposition() or zero_mean_mvn_samples(n)"
    ),
}

_FOR_NUMPY = {
    "take take_along_axis": "To index an array with a lazy tensor, write portalazy.lookup(array, index)",
    "astype": "Its type follows from those of its arrays, so convert those",
    "copy": "Write copy.copy(K), which shares the arrays, or copy.deepcopy(K)",
    "clip": "Write K.clamp(low, high)",
    "pow": "Write K ** p",
    "any": "Write condition.max(dim=(0, 1)), or dim=1 for each row",
    "all": "Write condition.min(dim=(0, 1)), or dim=1 for each row",
    "std var": "Use K.mean(dim=1), and the mean of the squared deviations from it",
    "softmax": "Write K.sumsoftmaxweight(weight, dim=1), or (K - Vi(K.logsumexp(dim=1))).exp() for the lazy matrix",
    "concatenate stack": "To join vectors write x.concat(y), and to join matrices portalazy.block([[A, B], [C, D]])",
    "logdet slogdet det": "With torch, write portalazy.torch.as_linear_operator(K).add_jitter(alpha).logdet()",
    "eigh eigvalsh eig eigvals": "For the largest eigenvalues, pass K to scipy.sparse.linalg.eigsh",
    "svd svdvals": "For the largest singular values, pass K to scipy.sparse.linalg.svds",
    "cholesky": "To solve, write K.solve(b)",
}

# Few reductions are a reduction of the rows' results: the variance of their variances is not the variance.
_OVER_ALL_PAIRS = {
    "prod": "K.prod(dim={j}).prod()",
    "argmin": "K.min_argmin(dim={j}), and take the row of its least value",
    "argmax": "K.max_argmax(dim={j}), and take the row of its greatest value",
    "norm": "K.abs().square().sum(dim={all}) ** 0.5 for the 2-norm",
    "var": "(K - K.mean(dim={all})).square().mean(dim={all}), which has correction=0",
    "std": "(K - K.mean(dim={all})).square().mean(dim={all}) ** 0.5, which has correction=0",
}

_ADVICE = {
    library: {name: advice for names, advice in (_FOR_BOTH | own).items() for name in names.split()}
    for library, own in (("torch", _FOR_TORCH), ("numpy", _FOR_NUMPY))
}
_OF_OPERATORS = ("K.dense()", "K.diagonal()", "K.t()", "K.solve(", "K[", "K @ ", "block(", "scipy", "linear_operator")


def advice_for(library: str, name: str) -> str | None:
    """The lazy spelling of a function such as "torch.linalg.inv" or "Tensor.tril_", as a sentence with no full stop."""
    last = name.rpartition(".")[2]
    return _ADVICE[library].get(last) or _ADVICE[library].get(last.removesuffix("_"))


def advice_for_operator(library: str, name: str) -> str | None:
    """`advice_for`, if an operator such as `K @ K` can follow it. It has no masks, and few reductions."""
    advice = advice_for(library, name)
    is_possible = advice and any(spelling in advice for spelling in _OF_OPERATORS)
    return advice if is_possible else None


def advice_over_all_pairs(name: str, shape: tuple[int, ...], batch_axes: int) -> str:
    """A sentence on how to get a reduction over every axis, with a space before it, or nothing."""
    if name not in _OVER_ALL_PAIRS:
        return ""
    spelling = _OVER_ALL_PAIRS[name].format(j=batch_axes + 1, all=tuple(range(len(shape))))
    return f" Over all values, write {spelling}."
