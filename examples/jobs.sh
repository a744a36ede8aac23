#!/usr/bin/env bash
# A matrix product, a softmax, and the route that a job would take. Start `joulemux serve` first.
set -euo pipefail
url=${JOULEMUX_URL:-http://127.0.0.1:7878}
post() { curl --silent --show-error --fail-with-body "$url$1" --data "$2"; }

gemm='{"op": "gemm",
  "a": {"dtype": "int8", "shape": [2, 2], "data": [[1, 2], [3, 4]]},
  "b": {"dtype": "int8", "shape": [2, 2], "data": [[5, 6], [7, 8]]}}'
post /v1/route "$gemm"
post /v1/jobs "$gemm"
post /v1/jobs '{"op": "softmax", "x": {"dtype": "float32", "shape": [3], "data": [1, 1, "-inf"]}}'
