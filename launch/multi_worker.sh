#!/usr/bin/env bash
# Starts training workers. The first address is the chief's, which alone writes the run directory.
# usage: launch/multi_worker.sh HOST:PORT,HOST:PORT,... INDEX TRAIN_FLAG...     one worker, on each machine
#        launch/multi_worker.sh HOST:PORT,HOST:PORT,... all TRAIN_FLAG...       every worker, on this machine
set -euo pipefail

exit_with_error() { echo "error: $1" >&2; exit 2; }
[ $# -ge 2 ] || exit_with_error "usage: launch/multi_worker.sh HOST:PORT,HOST:PORT,... INDEX|all TRAIN_FLAG..."
address='[][A-Za-z0-9_.:-]+:[0-9]+'
[[ $1 =~ ^$address(,$address)+$ ]] || exit_with_error "$1 is not a list of two or more HOST:PORT"
IFS=, read -ra workers <<<"$1"
cluster="{\"worker\": [\"${1//,/\", \"}\"]}" index=$2
shift 2
python=$(dirname "$0")/../.venv/bin/python
[ -x "$python" ] || python=python3

run_worker() {
  export TF_CONFIG="{\"cluster\": $cluster, \"task\": {\"type\": \"worker\", \"index\": $1}}"
  exec "${PYTHON:-$python}" -m setfeat_tf.train "${@:2}"
}

if [ "$index" != all ]; then
  [[ $index =~ ^(0|[1-9][0-9]*)$ && $index -lt ${#workers[@]} ]] || exit_with_error "INDEX is $index, not all or 0 to $((${#workers[@]} - 1))"
  run_worker "$index" "$@"
fi

# Each local worker gets an equal, separate share of the GPUs.
if [ -n "${CUDA_VISIBLE_DEVICES+set}" ]; then
  IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES#-1}"
else
  mapfile -t gpus < <(nvidia-smi --query-gpu=uuid --format=csv,noheader 2>/dev/null | grep '^GPU-')
fi
gpus_per_worker=$((${#gpus[@]} / ${#workers[@]}))
((${#gpus[@]} % ${#workers[@]} == 0)) ||
  exit_with_error "${#gpus[@]} GPUs do not divide among ${#workers[@]} workers; select some, or none, with CUDA_VISIBLE_DEVICES"
pids=()
for index in "${!workers[@]}"; do
  worker_gpus=$(IFS=,; echo "${gpus[*]:index*gpus_per_worker:gpus_per_worker}")
  CUDA_VISIBLE_DEVICES=$worker_gpus run_worker "$index" "$@" &
  pids+=($!)
done
trap 'kill -TERM "${pids[@]}" 2>/dev/null; wait; exit 143' INT TERM
status=0
for pid in "${pids[@]}"; do wait "$pid" || status=$?; done
exit "$status"
