#!/usr/bin/env bash
# Install the launchers that tests/integration drives. Usage: install.sh VENV. Safe to run again.
set -euo pipefail

venv="${1:?usage: install.sh VENV}"

declare -A package_of=(
    [mpirun]=openmpi-bin
    [ip]=iproute2
    [munged]=munge
    [slurmctld]=slurm-wlm
)
missing=()
for program in "${!package_of[@]}"; do
    PATH="$PATH:/usr/sbin:/sbin" command -v "$program" >/dev/null || missing+=("${package_of[$program]}")
done

if [ "${#missing[@]}" -gt 0 ]; then
    if [ "$(id -u)" -ne 0 ] || ! command -v apt-get >/dev/null; then
        echo "The integration tests need system packages, and installing them takes root and apt-get." >&2
        echo "Run this, or your system's equivalent, and try again:" >&2
        echo "    sudo apt-get install --no-install-recommends ${missing[*]}" >&2
        exit 1
    fi
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
fi

# Naming the installed torch keeps pip from replacing it.
torch="$("$venv/bin/python" -c 'from importlib.metadata import version; print(version("torch").split("+")[0])')"
"$venv/bin/python" -m pip install --quiet "torch==$torch" accelerate lightning deepspeed transformers

# neural-lam has its own requirements for xarray, zarr and torch_geometric.
[ -x "$venv/mllam/bin/python" ] || "$venv/bin/python" -m venv "$venv/mllam"
"$venv/mllam/bin/python" -m pip install --quiet --no-compile "torch==$torch" mllam-data-prep==0.7.0 neural-lam==0.7.0

# The libraries whose objects and readers the cache knows.
"$venv/bin/python" -m pip install --quiet --no-compile "torch==$torch" \
    dask distributed duckdb netCDF4 omegaconf opencv-python-headless pandas polars pyarrow pymatgen rasterio rdkit \
    safetensors scikit-learn scipy soundfile tables tensorstore tokenizers torch_geometric xarray zarr ziglang

# These need older versions of some of the above, so they go in an environment that is layered over $venv.
packages="$(dirname "$0")/../../.venv-packages"
site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
"$venv/bin/python" -m venv "$packages"
site_packages "$venv" >"$(site_packages "$packages")/core.pth"
"$packages/bin/python" -m pip install --quiet --no-compile "torch==$torch" \
    anemoi-datasets==0.5.47 datasets hydra-core mace-torch==0.3.17 neuraloperator==2.0.0 the_well==1.2.0 \
    chemprop chgnet schnetpack
