#!/usr/bin/env bash
# Asks for a chat completion, then checks it as an auditor would: offline, by computing it again.
# Start `joulemux serve --model NAME` first, and pass NAME.
set -euo pipefail
url=${JOULEMUX_URL:-http://127.0.0.1:7878}
model=${1:?pass the name of a served model}
files=$(mktemp -d)
trap 'rm -r "$files"' EXIT
fetch() { curl --silent --show-error --fail-with-body "$@"; }

cat >"$files/request.json" <<END
{"model": "$model", "messages": [{"role": "user", "content": "What is a joule?"}], "max_tokens": 32}
END
fetch "$url/v1/chat/completions" --data "@$files/request.json" | tee "$files/completion.json"
id=$(python3 -c 'import json, sys; print(json.load(sys.stdin)["id"])' <"$files/completion.json")
fetch "$url/v1/jobs/$id" --output "$files/job.json"

# The operator hands these keys to the auditor once.
joulemux keys export "$files/trust"
joulemux replay "$files/job.json" "$files/request.json" --trust "$files/trust"
