#!/usr/bin/env bash
# Builds the source distribution and from it the wheel, into target/dist. Then, outside the
# checkout, it installs boltmesh in the ways that docs/get-started.md shows, and runs the demo's job,
# with `run` and with `serve`.
#
# The binaries come from target/release, or from the build that BOLTMESH_BUILD names, so nothing is
# compiled. The git URL leads to a repository of the same sources, committed or not.
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export BOLTMESH_BUILD=${BOLTMESH_BUILD:-$root/target/release}
BOLTMESH_BUILD=$(cd "$BOLTMESH_BUILD" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

export PIP_DISABLE_PIP_VERSION_CHECK=1 UV_TOOL_DIR=$work/uv UV_TOOL_BIN_DIR=$work/bin
export UV_PYTHON_DOWNLOADS=never
unset PYTHONPATH VIRTUAL_ENV
python3 -m venv tools
tools/bin/pip install -q uv==0.13.8
mkdir bin
ln -s "$work/tools/bin/uv" bin
export PATH=$work/bin:$PATH

step() { echo "== $1, at $SECONDS s"; }

# with_mlx NAME: a new environment that holds stock MLX, and not boltmesh.
with_mlx() {
    uv venv -q --python python3 "$1"
    uv pip install -q --python "$1" -r "$root/requirements.txt"
}

# served COMMAND PYTHON: asks a server the demo's question.
served() (
    "$1" serve -n 3 --link virtual --timeout 60 --port 0 --python "$2" \
        --model HuggingFaceTB/SmolLM2-135M-Instruct </dev/null >urls &
    trap 'kill $! && wait $! || true' EXIT
    until url=$(grep -so 'http://.*/v1' urls); do
        kill -0 $!
        sleep 0.2
    done
    rm urls
    curl -sS --noproxy '*' --max-time 300 "$url/chat/completions" -d \
        '{"messages": [{"role": "user", "content": "What is the capital of France?"}], "max_tokens": 8}'
)

# demo COMMAND PYTHON
demo() {
    "$1" run -n 3 --link virtual -- "$2" -m mlx_lm.generate --max-tokens 8 \
        --model HuggingFaceTB/SmolLM2-135M-Instruct --prompt 'What is the capital of France?' \
        </dev/null 2>&1 | tee answer
    grep -q 'by tensor over 3 ranks' answer
    test "$(grep -c 'The capital of France is Paris' answer)" = 1
    served "$@" | tee answer
    echo
    grep -q 'The capital of France is Paris' answer
}

step "building"
rm -rf "$root/target/dist"
uv build -q --python python3 --out-dir "$root/target/dist" "$root"
cp -R "$root/target/dist" dist
ls -l dist

step "the source distribution holds all that Cargo needs"
mkdir source
tar -xzf dist/*.tar.gz -C source --strip-components 1
cargo metadata -q --locked --format-version 1 --manifest-path source/Cargo.toml >/dev/null
for directory in crates scripts; do
    diff -r -x __pycache__ "$root/$directory" "source/$directory"
done

step "the manual's ways to install"
rm source/PKG-INFO
git init -q source
git -C source add .
git -C source -c user.name=test -c user.email=test@localhost commit -q --no-gpg-sign -m Source
with_mlx other
ln -s "$root/examples" examples
URL=file://$work/source python3 "$root/scripts/run_page.py" "$root/docs/get-started.md" \
    "Other ways to install"

step "the wheel, in a clean environment"
with_mlx from-wheel
tools/bin/pip --python from-wheel install -q --no-index dist/*.whl
from-wheel/bin/boltmesh man | cmp - from-wheel/share/man/man1/boltmesh.1
for file in bash-completion/completions/boltmesh.bash fish/vendor_completions.d/boltmesh.fish \
    zsh/site-functions/_boltmesh; do
    from-wheel/bin/boltmesh completions "${file%%[-/]*}" | cmp - "from-wheel/share/$file"
done
from-wheel/bin/python -c 'import mlx_lm.utils as u
u.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=u.DEFAULT_ALLOW_PATTERNS)'
export HF_HUB_OFFLINE=1
demo from-wheel/bin/boltmesh from-wheel/bin/python

step "the git URL, with a Python in another environment"
demo from-git/bin/boltmesh other/bin/python

step "passed"
