#!/usr/bin/env bash
# On a machine with an NVIDIA GPU: the core's tests and the GPU's benchmarks, which go into the docs.
# The time-outs hold the whole to eight minutes; a part that runs over is a failure.
set -uo pipefail
cd "$(dirname "$0")/.."
export JAX_PLATFORMS=cuda,cpu XLA_FLAGS=""
timeout 210 python -m pytest --numprocesses=8 --dist=load tests/splines/test_spline.py tests/fit/test_fit.py
tests=$?
timeout 260 python -m benchmarks --write && exit "$tests"
