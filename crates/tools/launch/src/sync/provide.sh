# shellcheck shell=sh
# Sees that this Mac has the launcher's Python environment, and prints its rank and how it does.
#
# The arguments are the path of the launcher's Python, the source of describe.py, what that printed
# for the launcher, the environment's path from the home folder, and `sent` if uv is on the input.
set -eu
python=$1 describe=$2 wanted=$3 link=$HOME/$4
store=${link%/*}
say() { echo "$MLX_RANK $1"; }
works() { "$link/bin/python" -E -c '' </dev/null 2>/dev/null; }
finish() { say "$1"; exit 0; }

cd
found=$("$python" -E -c "$describe" </dev/null 2>/dev/null | grep -v '^#') || true
if [ "$found" = "$wanted" ]; then finish same; fi
if works; then finish provided; fi

mkdir -p "$store"
draft=$(mktemp -d "$link.XXXXXX")
trap 'rm -rf "$draft"' EXIT
trap 'exit 1' HUP INT PIPE TERM
PATH=$PATH:$HOME/.local/bin:$HOME/.cargo/bin:/opt/homebrew/bin:/usr/local/bin:$store
if ! command -v uv >/dev/null; then
    [ "$5" = sent ] || finish lacks-uv
    cat >"$draft/uv"
    chmod 755 "$draft/uv"
    if ! "$draft/uv" --version >/dev/null 2>&1; then finish lacks-uv; fi
    mv -f "$draft/uv" "$store/uv"
fi

say installing
uv venv --quiet --no-project --python "$(printf '%s\n' "$wanted" | sed 1q)" "$draft" </dev/null
printf '%s\n' "$wanted" | sed 1d | uv pip install --quiet --no-deps --python "$draft" -r -

# An environment cannot be moved, so a link makes it appear. Another rank may have made one by now.
works || rm -f "$link"
if ln -sn "$draft" "$link" 2>/dev/null; then trap - EXIT; fi
works
finish provided
