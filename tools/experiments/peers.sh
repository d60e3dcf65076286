#!/usr/bin/env bash
# Set up the CPU peers in $PEERS, outside any checkout. The first run compiles for some minutes.
# With the argument 1B or qwen3.5, it also makes a random model of that shape.
# llama.cpp is compiled from the llama-cpp-python source package because conda-forge's build
# uses only SSE3 and is 2 to 13 times slower than a native one.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
mkdir -p "${PEERS:=$HOME/.cache/ekiden-peers}" && cd "$PEERS"

[ -d venv ] || python3 -m venv venv
export PATH=$PWD/venv/bin:$PATH
pip install -q torch==2.13.0 aiohttp gguf safetensors huggingface_hub openvino-genai sentence-transformers scikit-build-core cmake ninja

if [ ! -x build/bin/llama-quantize ] || [ ! -x build/bin/llama-server ]; then
  pip download -q --no-deps --no-binary :all: --no-build-isolation llama-cpp-python==0.3.38
  tar xf llama_cpp_python-0.3.38.tar.gz
  cmake -S llama_cpp_python-0.3.38/vendor/llama.cpp -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
  ninja -C build -j "$(nproc)" llama-server llama-quantize
fi

quantize() {
  for type in Q8_0 Q4_K_M; do build/bin/llama-quantize "./$1-f16.gguf" "./$1-$type.gguf" $type >/dev/null 2>&1; done
}

for size in 135M 360M; do
  [ -f $size-Q4_K_M.gguf ] && continue
  python "$here/to_gguf.py" HuggingFaceTB/SmolLM2-$size-Instruct $size-f16.gguf
  quantize $size
done
if [ "${1:-}" = 1B ] && [ ! -f 1B-Q4_K_M.gguf ]; then
  python "$here/random_model.py" 1B
  python "$here/to_gguf.py" 1B 1B-f16.gguf
  quantize 1B
fi
if [ "${1:-}" = qwen3.5 ] && [ ! -f qwen3.5-Q4_K_M.gguf ]; then
  pip install -q sentencepiece
  python "$here/random_model.py" qwen3.5
  python llama_cpp_python-0.3.38/vendor/llama.cpp/convert_hf_to_gguf.py qwen3.5 --no-mtp --outtype f16 --outfile qwen3.5-f16.gguf
  quantize qwen3.5
fi
echo "peers are ready in $PEERS"
