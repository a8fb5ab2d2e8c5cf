#!/usr/bin/env bash
# Each way to install HEAD works outside the checkout. The light install and the wheel need no
# compiler and under a minute. The wheel, an sdist and a git URL each run the demo and a worker.
set -euo pipefail
python=${1:-python3}
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'kill $(jobs -p) 2> /dev/null || true; rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export PIP_CACHE_DIR=${PIP_CACHE_DIR:-$HOME/.cache/pip}

install_without_compiler() {
  "$python" -m venv --clear user
  SECONDS=0
  CC=false CXX=false user/bin/pip install --quiet --no-cache-dir "$1"
  echo "Installed in $SECONDS s"
  ((SECONDS < 60))
}

run_demo_and_worker() {
  user/bin/dflash-gguf --version
  user/bin/dflash-gguf demo
  cmp target.gguf cache/dflash-gguf/demo/target-q8_0.gguf

  : > worker.log
  user/bin/dflash-gguf worker --port 0 --threads 1 > worker.out 2> worker.log &
  until grep -q '^lending' worker.log; do
    kill -0 $!
    sleep 0.2
  done
  user/bin/dflash-gguf run --target target.gguf --draft draft.gguf --threads 1 --max-tokens 16 \
    --rpc "$(awk '/^lending/ {print $NF}' worker.log)" 'What is the capital of France?' < /dev/null > answer
  kill $!
  grep Paris answer
}

git clone --quiet "$checkout" source

echo "== without the runtime"
DFLASH_GGUF_RUNTIME=0 install_without_compiler ./source
user/bin/dflash-gguf convert HuggingFaceTB/SmolLM2-135M-Instruct -o target.gguf
user/bin/dflash-gguf convert source/cli/data/demo-draft --target target.gguf -o draft.gguf
user/bin/dflash-gguf validate draft.gguf --target target.gguf --source source/cli/data/demo-draft

echo "== make wheel"
make --silent -C source wheel PYTHON="$python" VENV=.venv > wheel.log 2>&1 || { cat wheel.log; exit 1; }
wheel=$(echo source/dist/*-manylinux_*.whl)
"$python" "$checkout/tests/install/check_wheel.py" "$wheel"
install_without_compiler "$wheel"
user/bin/python "$checkout/tests/install/check_fork.py" target.gguf
run_demo_and_worker

"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --sdist --outdir dist source > sdist.log

for package in dist/*.tar.gz "git+file://$checkout"; do
  echo "== $package"
  "$python" -m venv --clear user
  user/bin/pip install --quiet "$package"
  run_demo_and_worker
done
