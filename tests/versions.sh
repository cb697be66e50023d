#!/usr/bin/env bash
# The quick tests on the newer Pythons and torch releases, each in an environment of its own.
# Arguments go to pytest. PYTHON_3_12 and PYTHON_3_13 may name the interpreters.
set -euo pipefail
cd "$(dirname "$0")/.."

status=0
for pair in 3.12:2.14.1 3.13:2.15.0; do
  python=${pair%:*} torch=${pair#*:}
  venv=.venv-py$python-torch$torch
  variable=PYTHON_${python/./_}
  [ -d "$venv" ] || "${!variable:-python$python}" -m venv "$venv"
  grep --invert-match '^torch==' constraints.txt >"$venv/constraints.txt"
  "$venv/bin/pip" install --quiet --constraint "$venv/constraints.txt" "torch==$torch" --editable '.[dev]'
  echo "Python $python, torch $torch"
  OMP_NUM_THREADS=1 "$venv/bin/pytest" --numprocesses auto --dist loadfile -m "not slow" "$@" || status=1
done
exit $status
