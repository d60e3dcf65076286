#!/usr/bin/env bash
# Run tests on an emulated Arm CPU, from x86 Debian 12 with the project's environment active. Nothing is installed
# outside FOLDER. Compiling takes minutes under emulation, so choose few tests.
#
#     tools/experiments/arm.sh FOLDER CPU [pytest arguments]
#
# CPU is one of QEMU's: max has sdot and bfdot, neoverse-n1 has sdot only, and cortex-a72 has neither.
# The tests hide bfdot, so test_cpu_bfloat16.py also needs NUMBA_CPU_FEATURES=+dotprod,+bf16.
set -euo pipefail
folder=$(realpath -m "$1") cpu=$2
shift 2
cd "$(dirname "$0")/../.."

unpack() { # Debian's packages for one architecture, with what they need
    local state=$folder/apt-$1 root=$folder/$1
    local options=(-qq -o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "Dir::State=$state"
        -o "Dir::State::status=/dev/null" -o "Dir::Cache=$state")
    shift
    mkdir -p "$state/lists/partial" "$state/archives/partial"
    apt-get "${options[@]}" update
    apt-get "${options[@]}" install -y --download-only --no-install-recommends "$@"
    for package in "$state"/archives/*.deb; do dpkg -x "$package" "$root"; done
}

if [ ! -e "$folder/ready" ]; then
    unpack amd64 qemu-user-static
    unpack arm64 python3.11 libstdc++6 libgomp1
    # Only the packages with compiled code. The rest come from the active environment. This torch needs no CUDA.
    compiled='hypothesis|kernels|llguidance|llvmlite|markupsafe|msgspec|numba|numpy|orjson|pillow|psutil|pydantic.core'
    compiled+='|pyyaml|pyzmq|regex|safetensors|sentencepiece|tokenizers|xxhash'
    pip freeze | grep -iE "^($compiled)==" > "$folder/requirements.txt"
    pip install -q --no-deps --no-compile --upgrade --target "$folder/site-packages" --only-binary :all: \
        --platform=manylinux{2014,_2_{26,27,28,31,34}}_aarch64 -r "$folder/requirements.txt" torch==2.9.1
    touch "$folder/ready"
fi

pure=$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export PYTHONPATH=$folder/site-packages:$PWD/engine_core:$PWD/frontend:$PWD/transport:$pure
export PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 # Some plugins have x86 code.
[ "$cpu" != max ] || cpu=max,pauth=off,sve=off,sme=off # The kernels use none of these, which are slow to emulate.
exec "$folder/amd64/usr/bin/qemu-aarch64-static" -L "$folder/arm64" -cpu "$cpu" "$folder/arm64/usr/bin/python3.11" \
    -m pytest -p xdist -p timeout --timeout=0 "$@"
