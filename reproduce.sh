#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: bash reproduce.sh COMMAND [flags]      (COMMAND --help lists its flags)

  quick            the SVM, DCL and an untrained encoder on generated shapes
  test             the proofs and all other tests
  cifar10, stl10   the paper's table and figures
  controls         is it the QP that helps? tuned baselines and controls, on CIFAR-10
  bench            time, memory and error of the SVM step
  agreement        accuracy after training with the fast step and the exact one
  loading          time and memory of reading images
  overlap, biases, drift   the companion papers' experiments
TEXT
}

case "${1:-}" in
    quick | bench | agreement | loading | overlap | biases | drift) program=(-m "studies.$1") ;;
    controls) program=(-m studies.controls --dataset cifar10) ;;
    cifar10 | stl10) program=(-m studies.paper --dataset "$1") ;;
    test) program=(-m pytest) ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
esac

root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
ready() {
    "$1" -c 'import torch, torchvision, scipy, cvxopt, matplotlib, hypothesis, pytest, sklearn
assert torch.__version__ >= "2.11"' 2>/dev/null
}
python=$(command -v python || command -v python3)
if ! ready "$python"; then
    if ! ready "$root/.venv/bin/python"; then
        echo "installing the requirements into $root/.venv" >&2
        "$python" -m venv "$root/.venv"
        "$root/.venv/bin/python" -m pip install --quiet -r "$root/requirements.txt"
    fi
    python=$root/.venv/bin/python
fi

# By default glibc returns each large tensor to the system, and a CPU step pays in page faults.
export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0} MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if [[ $1 == test ]]; then cd "$root"; fi
exec "$python" "${program[@]}" "${@:2}"
