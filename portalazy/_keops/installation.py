"""Makes `import pykeops` give this library, in one process. Nothing is written to disk."""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOTS = ("pykeops", "keopscore")
# These look for PyKeOps once, as they are imported, and do without it in silence.
_CLIENTS = ("geomloss", "gpytorch", "torchdr")
_SETTINGS = "portalazy._keops.settings"

_GENERIC = "generic_argkmin generic_argmin generic_logsumexp generic_sum"
_PRIVATE_HERE = {"Var": "_variable"}
_BY_LIBRARY = {
    "": ("", "*"),
    ".cluster": (".cluster", "*"),
    ".cluster.grid_cluster": (".cluster", "grid_cluster"),
    ".cluster.matrix": (".cluster", "from_matrix"),
    ".cluster.utils": (".cluster", "cluster_centroids cluster_ranges cluster_ranges_centroids sort_clusters swap_axes"),
    ".generic": ("", ""),
    ".generic.generic_ops": ("", _GENERIC),
    ".generic.generic_red": ("", "Genred"),
    ".lazytensor": ("", ""),
    ".lazytensor.LazyTensor": ("", "ComplexLazyTensor LazyTensor Pm Vi Vj Var"),
    ".operations": ("", "KernelSolve"),
    ".utils": (".utils", "*"),
}
# Each module, the module of ours that its names come from, and those names. A star stands for `__all__`.
MODULES = {
    "pykeops": (
        _SETTINGS,
        "__version__ verbose set_verbose default_device_id numpy_found torch_found clean_pykeops check_health "
        "set_build_folder get_build_folder test_numpy_bindings test_torch_bindings show_cuda_status",
    ),
    "pykeops.config": (_SETTINGS, "gpu_available numpy_found torch_found get_build_folder"),
    "pykeops.common": (_SETTINGS, ""),
    "pykeops.common.gpu_utils": (_SETTINGS, "get_gpu_number"),
    "pykeops.common.lazy_tensor": ("portalazy._keops.complex_classes", "*"),
    "pykeops.common.operations": ("portalazy._keops.helpers", "ConjugateGradientSolver"),
    "pykeops.common.utils": (
        "portalazy._keops.helpers",
        "axis2cat cat2axis WarmUpGpu pyKeOps_Print pyKeOps_Message pyKeOps_Warning",
    ),
    "pykeops.numpy.test_install": (_SETTINGS, "test_numpy_bindings"),
    "pykeops.torch.test_install": (_SETTINGS, "test_torch_bindings"),
    **{
        f"pykeops.{library}{path}": (f"portalazy.{library}{source}", names)
        for library in ("numpy", "torch")
        for path, (source, names) in _BY_LIBRARY.items()
    },
    "keopscore": (
        _SETTINGS,
        "__version__ verbose auto_factorize debug_ops debug_ops_at_exec clean_keops check_health set_build_folder "
        "build_folder show_cuda_status",
    ),
    "keopscore.config": (_SETTINGS, "use_cuda get_use_cuda get_build_folder"),
    "keopscore.config.config": (_SETTINGS, "use_cuda get_use_cuda get_build_folder"),
    "keopscore.config.cuda_config": (_SETTINGS, "get_use_cuda"),
}


def install_as_pykeops() -> None:
    """From now on, `import pykeops` gives this library in this process, whether or not PyKeOps is installed.

    Call it before importing anything that uses PyKeOps. For a whole script, there is `portalazy run script.py`.

    >>> import portalazy, portalazy.numpy
    >>> portalazy.install_as_pykeops()
    >>> from pykeops.numpy import LazyTensor
    >>> LazyTensor is portalazy.numpy.LazyTensor
    True
    """
    if _IMPORTER in sys.meta_path:
        return
    for root in _ROOTS:
        if sys.modules.get(root) is not None:
            raise RuntimeError(
                f"The real {root} has been imported already, and cannot be replaced. Call install_as_pykeops() ahead "
                "of the other imports, or start the program with `portalazy run script.py`."
            )
    for client in _CLIENTS:
        if client in sys.modules:
            message = f"{client} has already found no PyKeOps. Call install_as_pykeops() before importing it."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    sys.meta_path.insert(0, _IMPORTER)


class _Importer:
    """The finder and loader, on `sys.meta_path`, of the modules in `MODULES`."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Packages have an empty path, so that a module which we lack is not taken from the real PyKeOps.
        if name not in MODULES:
            return None
        return ModuleSpec(name, self, origin="portalazy", is_package=any(m.startswith(f"{name}.") for m in MODULES))  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _StandIn(spec.name, f"portalazy in the place of {spec.name}.")

    def exec_module(self, module: ModuleType) -> None:
        source, names = MODULES[module.__name__]
        ours = importlib.import_module(source)
        listed = ours.__all__ if names == "*" else names.split()
        vars(module)["__all__"] = [name for name in listed if not name.startswith("_")]
        # What is missing here is worked out when it is asked for.
        spellings = {name: _PRIVATE_HERE.get(name, name) for name in listed}
        vars(module).update({name: vars(ours)[own] for name, own in spellings.items() if own in vars(ours)})


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        """Compute a lazy setting, or import a submodule.

        PyKeOps imports all its modules at once, so programs reach them as attributes.
        """
        source, names = MODULES[self.__name__]
        if name in names.split():
            return getattr(sys.modules[source], name)
        if f"{self.__name__}.{name}" in MODULES:
            return importlib.import_module(f"{self.__name__}.{name}")
        raise AttributeError(f"module {self.__name__!r}, which portalazy stands in for, has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        # Importing cluster.grid_cluster, the module, must not hide the function of that name.
        if not (isinstance(value, _StandIn) and name in vars(self)):
            super().__setattr__(name, value)


_IMPORTER = _Importer()
