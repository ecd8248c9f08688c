#!/bin/sh
# One question with curl: reserve, call the model, settle.
#
#   ration dev
#   sh ask.sh
set -eu

call() {
    curl --silent --show-error --fail-with-body --max-time 10 \
        --header "authorization: Bearer ${RATION_KEY:-}" --header "content-type: application/json" \
        --data "$2" "${RATION_URL:-http://127.0.0.1:7421}/v1/$1"
}

if ! reply=$(call reserve '{"user": "alice", "estimate": {"tokens": 1200}}'); then
    printf '%s\n' "$reply" # a denial or an error
    exit 1
fi
id=$(printf '%s' "$reply" | sed 's/.*"reservation_id": *"\([^"]*\)".*/\1/') # or: jq -r .reservation_id

# Call the model here. If it fails: call refund "{\"reservation_id\": \"$id\"}"

call settle "{\"reservation_id\": \"$id\", \"usage\": {\"input_tokens\": 700, \"output_tokens\": 250}}"
