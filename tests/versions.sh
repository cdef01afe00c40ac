#!/usr/bin/env bash
# Run the core tests on the oldest and the newest versions that the package claims.
# Usage: versions.sh [oldest|newest] [pytest arguments]. It needs micromamba.
set -euo pipefail
cd "$(dirname "$0")/.."

declare -A conda=([oldest]="python=3.10 pytorch=2.4.*=cpu* numpy=1.26" [newest]="python=3.14 pytorch=*=cpu*")
names=(oldest newest)
if [ $# -gt 0 ] && [ -n "${conda[$1]:-}" ]; then
    names=("$1")
    shift
fi

for name in "${names[@]}"; do
    env="$PWD/.venv-$name"
    if [ ! "$env/.ready" -nt setup.cfg ]; then
        read -ra wanted <<<"${conda[$name]}"
        [ -d "$env" ] || micromamba create --quiet --yes --prefix "$env" --channel conda-forge "${wanted[@]}" pip
        # Each "name>=floor" of setup.cfg becomes "name==floor.*".
        floors="$(sed -nE 's/^ +([[:alnum:]_-]+)>=([0-9.]+)$/\1==\2.*/p' setup.cfg)"
        [ "$name" = oldest ] || floors=""
        "$env/bin/python" -m pip install --quiet --constraint <(echo "$floors") --editable ".[dev]"
        touch "$env/.ready"
    fi
    PATH="$env/bin:$PATH" "$env/bin/python" -m pytest -q -n 3 --dist worksteal "$@"
done

# A login node's Python may differ from the job's.
if [ ${#names[@]} = 2 ]; then
    oldest="$(.venv-oldest/bin/python -m tests.state.portable)"
    .venv-newest/bin/python -m tests.state.portable | diff <(echo "$oldest") -
    echo "The keys are equal."
fi
