#!/usr/bin/env bash
# Installs, then trains on the built-in glyphs. Arguments go to the trainer.
set -euo pipefail
cd "$(dirname "$0")/.."
launch/setup.sh
.venv/bin/python -m setfeat_tf.train --dataset=glyphs --run_dir=runs/glyphs "$@"
echo "See the curves with: .venv/bin/tensorboard --logdir runs"
