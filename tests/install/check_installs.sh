#!/usr/bin/env bash
# A wheel, an sdist and a git URL of HEAD each install outside the checkout and run the demo.
set -euo pipefail
python=${1:-python3}
checkout=$(git rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export XDG_CACHE_HOME=$work/cache HF_HOME=${HF_HOME:-$HOME/.cache/huggingface}
export PIP_CACHE_DIR=${PIP_CACHE_DIR:-$HOME/.cache/pip}

git clone --quiet "$checkout" source
"$python" -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source > build.log

for package in dist/*.whl dist/*.tar.gz "git+file://$checkout"; do
  echo "== $package"
  "$python" -m venv --clear user
  user/bin/pip install --quiet "$package"
  user/bin/dflash-gguf --version
  user/bin/dflash-gguf demo
done
