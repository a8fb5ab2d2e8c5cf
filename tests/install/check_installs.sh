#!/usr/bin/env bash
# A wheel, an sdist and a git URL of HEAD each install outside the checkout and run the demo.
# Before them, the light install needs no compiler and under a minute.
set -euo pipefail
python=${1:-python3}
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export PIP_CACHE_DIR=${PIP_CACHE_DIR:-$HOME/.cache/pip}

git clone --quiet "$checkout" source

echo "== without the runtime"
"$python" -m venv light
SECONDS=0
CC=false CXX=false DFLASH_GGUF_RUNTIME=0 light/bin/pip install --quiet --no-cache-dir ./source
echo "Installed in $SECONDS s"
((SECONDS < 60))
light/bin/dflash-gguf convert HuggingFaceTB/SmolLM2-135M-Instruct -o target.gguf
light/bin/dflash-gguf convert source/cli/data/demo-draft --target target.gguf -o draft.gguf
light/bin/dflash-gguf validate draft.gguf --target target.gguf --source source/cli/data/demo-draft

"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source > build.log

for package in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  echo "== $package"
  "$python" -m venv --clear user
  user/bin/pip install --quiet "$package"
  user/bin/dflash-gguf --version
  user/bin/dflash-gguf demo
  cmp target.gguf cache/dflash-gguf/demo/target-q8_0.gguf
done
