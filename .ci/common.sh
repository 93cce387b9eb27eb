# Sourced by each script here. All but `run` use the active Python environment, which `.ci/install` fills.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

export CI=true  # A missing OpenCL driver or NVRTC now fails the tests that would skip.
export PIP_QUIET=1
# Large packages are installed without byte code, so the few files in use must keep theirs.
unset PYTHONDONTWRITEBYTECODE

# Set CI_SCRATCH to a folder of your own to keep installs and kernels from one run to the next.
if [ -z "${CI_SCRATCH:-}" ]; then
    CI_SCRATCH=$(mktemp -d)
    temporary=$CI_SCRATCH
fi
export CI_SCRATCH
# Kernels do not depend on torch's release, so all parts share them.
export PORTALAZY_CACHE_DIR="${PORTALAZY_CACHE_DIR:-$CI_SCRATCH/kernels}" POCL_CACHE_DIR="${POCL_CACHE_DIR:-$CI_SCRATCH/pocl}"

clean_up() {
    for job in $(jobs -pr); do kill -- "-$job" || true; done
    wait
    rm -rf "${temporary:-}"
}
trap clean_up EXIT

# The oldest release of a package that pyproject.toml allows.
floor() {
    grep -m1 -oP "\"$1>=\K[0-9.]+" pyproject.toml
}
