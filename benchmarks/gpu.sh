#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the core's tests and the GPU's benchmarks, which go into the docs.
# The time-outs hold the whole to ten minutes; a part that runs over is a failure.
set -uo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cuda,cpu XLA_FLAGS=""
timeout 180 python -m pytest --numprocesses=auto --maxprocesses=14 --dist=load tests/splines/test_spline.py tests/fit/test_fit.py
tests=$?
timeout 400 python -m benchmarks gpu --write && exit "$tests"
