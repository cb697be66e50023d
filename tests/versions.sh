#!/usr/bin/env bash
# The quick tests and AOTInductor's on other Pythons and releases, each row in its own environment.
# An argument chooses the rows that hold it. PYTHON_3_12 and its like may name the interpreters.
set -euo pipefail
cd "$(dirname "$0")/.."

# Python, what is not as in constraints.txt, and the tests.
rows=(
  "3.12|torch==2.11.0 onnx==1.23.1 onnxruntime==1.30.0|tests"
  "3.12|torch==2.12.1|tests"
  "3.12|torch==2.14.1|tests"
  "3.13|torch==2.15.0|tests"
  "3.11|onnxruntime==1.23.0 onnx==1.19.0 onnxscript==0.6.0 onnx-ir==0.1.16 openvino==2026.0.0|tests/cli tests/compare tests/convert tests/compilers/onnxruntime tests/compilers/openvino tests/compilers/conformance"
)

status=0
for row in "${rows[@]}"; do
  [[ $row == *"${1:-}"* ]] || continue
  IFS='|' read -r python pins tests <<<"$row"
  first=${pins%% *} variable=PYTHON_${python/./_}
  venv=.venv-py$python-${first/==/}
  [ -d "$venv" ] || "${!variable:-python$python}" -m venv "$venv"
  # Each release of torch brings its own Triton.
  own=$(sed -E 's/==[^ ]+ ?/|/g' <<<"$pins")triton
  grep --invert-match --extended-regexp "^($own)==" constraints.txt >"$venv/constraints.txt"
  "$venv/bin/pip" install --quiet --constraint "$venv/constraints.txt" $pins --editable '.[dev]'
  echo "Python $python, $pins"
  pytest=(env OMP_NUM_THREADS=1 "$venv/bin/pytest" --numprocesses auto)
  "${pytest[@]}" --dist loadfile -m "not slow" $tests || status=1
  if [[ $pins == torch* ]]; then # a package takes ten seconds, so none of its tests is quick
    "${pytest[@]}" -m "slow and not long" -k aoti tests/compilers || status=1
  fi
done
exit $status
