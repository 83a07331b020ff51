#!/usr/bin/env bash
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: bash reproduce.sh COMMAND [flags]      (COMMAND --help lists its flags)

  quick            the paper's comparison in miniature, on generated shapes
  test             the proofs and all other tests
  cifar10, stl10   the paper's table and figures
  controls         a fair contest, with every method tuned; --rule enters your own
  ensemble         the title's claim, measured along training runs
  triplets RUN     the triplets that the SVM weights most and least, for a finished run
  fewshot          fine-tuning a pretrained network on a few labelled images
  speed            the default SVM step against the paper's way, as users call it
  bench            time, memory and error of one step, beside its rivals
  agreement        the fast step's true error, along a training run
  rounding         how far bfloat16 and TF32 move a step
  scale, loading   time and memory of the other features, and of reading images
  overlap, biases, drift   the companion papers' experiments
  docs             rebuild the docs' tables and pictures from studies/results
TEXT
}

# Each command asks only for what it imports. Without cvxopt, scipy solves the exact dual.
needs=(torch torchvision scipy tqdm matplotlib)
case "${1:-}" in
    quick) program=(studies paper.quick "$1"); unset 'needs[4]' ;;
    cifar10 | stl10) program=(studies paper.table "$1" --dataset "$1") ;;
    controls) program=(studies paper.controls "$1" --dataset cifar10) ;;
    ensemble) program=(studies paper.ensemble "$1") ;;
    triplets) program=(studies paper.triplets "$1") ;;
    fewshot) program=(studies paper.fewshot "$1"); needs+=(timm pytorch_metric_learning) ;;
    bench) program=(studies benchmarks.step "$1") ;;
    speed | agreement | rounding | scale | loading) program=(studies "benchmarks.$1" "$1") ;;
    overlap | biases | drift) program=(studies "companions.$1" "$1") ;;
    docs) program=(studies docs "$1") ;;
    test) program=(pytest); needs+=(hypothesis pytest sklearn) ;;
    -h | --help) usage; exit ;;
    *) usage >&2; exit 2 ;;
esac

root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
missing() {
    "$1" - "${needs[@]}" <<'PYTHON'
import importlib.metadata, importlib.util, sys
absent = [name for name in sys.argv[1:] if not importlib.util.find_spec(name)]
if "torch" not in absent and [*map(int, importlib.metadata.version("torch").split(".")[:2])] < [2, 11]:
    absent.append("torch>=2.11")
if sys.version_info < (3, 12):  # the oldest that can read the code; GPU machines may have it
    absent = ["Python"]
print(*absent)
PYTHON
}
python=$(command -v python || command -v python3)
if absent=$(missing "$python") && [[ $absent ]]; then
    if [[ ! -x $root/.venv/bin/python || $(missing "$root/.venv/bin/python") ]]; then
        target=$(command -v "$root/.venv/bin/python" || echo "$python")
        if [[ $(missing "$target") == Python ]]; then
            echo "error: $target is too old; use Python 3.14 or later, and delete an older .venv" >&2
            exit 1
        fi
        echo "this Python lacks $absent; installing the requirements into $root/.venv" >&2
        "$python" -m venv "$root/.venv" &&
            "$root/.venv/bin/python" -m pip install --quiet -r "$root/requirements.txt" ||
            { echo "error: that failed; install ${absent/sklearn/scikit-learn} for $python" >&2; exit 1; }
    fi
    python=$root/.venv/bin/python
fi

# By default glibc returns each large tensor to the system, and a CPU step pays in page faults.
export MALLOC_MMAP_MAX_=${MALLOC_MMAP_MAX_:-0} MALLOC_TRIM_THRESHOLD_=${MALLOC_TRIM_THRESHOLD_:-4000000000}
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if [[ $1 == test ]]; then cd "$root"; fi
# -P: run this checkout's code, even from a folder that holds another copy.
exec "$python" -P -m "${program[@]}" "${@:2}"
