#!/bin/sh
# Installs the kit's wheels with no network, into a temporary folder, and runs gpu_check with the arguments given.
# Start it in the root of an Ekiden checkout. $PYTHON names another interpreter than python3.
set -eu
kit=$(cd "$(dirname "$0")" && pwd)
python=${PYTHON:-python3}
if [ ! -f tools/gpu_check.py ]; then
    echo "error: run this in the root of an Ekiden checkout" >&2
    exit 2
fi
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT
"$python" -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-cache-dir --no-compile \
    --find-links "$kit/wheels" --target "$site" --requirement "$kit/requirements.txt"
PYTHONPATH="$site${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1 "$python" tools/gpu_check.py "$@"
