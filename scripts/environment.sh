# Sourced by the other scripts. `install NAME...` makes .venv if there is none and installs the
# package with scripts/requirements/NAME.txt, unless those exact files are installed already.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv="$root/.venv"

create_venv() {
  if [ ! -x "$venv/bin/pip" ]; then
    local python=${PYTHON:-python3}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
      echo "bayesband needs Python 3.11 or later; set PYTHON to such an interpreter" >&2
      exit 1
    }
    "$python" -m venv "$venv"
  fi
}

install() {
  create_venv
  local name pins stamp
  for name in "$@"; do
    pins="$root/scripts/requirements/$name.txt"
    stamp="$venv/installed-$name"
    if ! cat "$pins" "$root/pyproject.toml" | cmp -s - "$stamp"; then
      echo "Installing the $name requirements into $venv ..." >&2
      "$venv/bin/pip" install --quiet -c "$root/scripts/requirements/base.txt" -r "$pins" -e "$root" >&2
      cat "$pins" "$root/pyproject.toml" > "$stamp"
    fi
  done
}
