#!/usr/bin/env bash
# Usage: install.sh [TRAINER...]
# Makes .venv-TRAINER in the project root for each trainer (by default all): their requirements conflict.
set -euo pipefail
cd "$(dirname "$0")/../.."

# Named in every install, so that pip never picks another build.
torch="${TORCH:-torch==2.13.0}"

add() { "$venv/bin/pip" install --quiet --no-compile "$torch" "$@"; }

add_deepmd() {
    add "$@" mpich --editable .
    # This optional library is built for another torch, and `dp --pt` stops when it cannot load it.
    rm -f "$venv"/lib/python*/site-packages/deepmd/lib/libdeepmd_op_pt.so
}

install_deepmd() { add_deepmd deepmd-kit==3.2.0 e3nn; }

install_deepmd31() { add_deepmd deepmd-kit==3.1.3; }

install_deepmd30() { add_deepmd deepmd-kit==3.0.1; }

# An older release that a launcher accepts, for a test to put first on PYTHONPATH.
add_older() { "$venv/bin/pip" install --quiet --no-deps --upgrade --target "$venv/older/$2" "$1==$2"; }

install_mace() {
    add mace-torch==0.3.17 --editable .
    add_older mace-torch 0.3.15
    add_older mace-torch 0.3.16
}

install_nequip() {
    add nequip==0.19.1 ase-db-backends --editable .
    add_older nequip 0.18.0
}

install_sevennet() { add sevenn==0.13.0 --editable .; }

install_metatrain() { add metatrain==2026.4.1 --editable .; }

install_chemprop() { add chemprop==2.3.1 --editable .; }

install_fairchem() {
    # Its requirements, less those that only a GPU uses.
    add ase ase-db-backends backoff clusterscope==0.0.18 e3nn huggingface-hub hydra-core "lmdb<=1.7.3" monty \
        numba "numpy<2.5" orjson pyyaml requests scipy "setuptools<81" submitit torchtnt tqdm wandb websockets
    add --no-deps fairchem-core==2.24.0
}

[ $# -gt 0 ] || set -- deepmd deepmd31 deepmd30 mace nequip sevennet metatrain chemprop fairchem
for trainer in "$@"; do
    if ! recipe="$(declare -f "install_$trainer")"; then
        echo "install.sh: no trainer is called $trainer" >&2
        exit 2
    fi
    venv=".venv-$trainer"
    # The other environments hold rank0util, and with it the requirements in setup.cfg.
    case "$trainer" in fairchem) ;; *) recipe+="$(declare -f add_deepmd; cat setup.cfg)" ;; esac
    wanted="$(cksum <<<"$torch $PWD $recipe")"
    if [ "$(cat "$venv/.ready" 2>/dev/null)" != "$wanted" ]; then
        echo "Installing $trainer in $venv"
        "${PYTHON:-python3}" -m venv "$venv"
        "install_$trainer"
        echo "$wanted" >"$venv/.ready"
    fi
done
