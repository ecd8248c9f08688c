#!/usr/bin/env bash
# Regenerates dump.sql.gz and views/, a database in stored format 1 and the rows of its views.
#
#     migrations/testdata/format1/generate.sh postgres://USER:PASSWORD@HOST/EMPTY_DATABASE
#
# It builds commit c555791, or runs the binary in RELEASED_BINARY, and writes through the
# HTTP API and the commands. SQL is used only to stop the clock and to delay the sums.
# It needs git, go, curl, psql and pg_dump, and the ports 17420 and 17421.
set -euo pipefail
cd "$(dirname "$0")"

export RATION_DATABASE_URL=$1 RATION_ADDR=127.0.0.1:17420 RATION_KEY=admin-secret PGTZ=UTC
http_addr=127.0.0.1:17421
temp_directory=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$temp_directory"' EXIT

binary=${RELEASED_BINARY:-$temp_directory/ration}
if [[ ! -x $binary ]]; then
    git -C "$(git rev-parse --show-toplevel)" archive c555791 | tar -x -C "$temp_directory"
    go build -C "$temp_directory" -o "$binary" ./cmd/ration
fi

run_ration() { "$binary" "$@" >/dev/null; }
run_sql() { psql "$RATION_DATABASE_URL" --no-psqlrc --quiet --no-align --pset=footer=off --command "$1"; }
set_clock() { run_sql "UPDATE ration.settings SET clock_stopped_at = '$1'"; }
wait_until() { until [[ $(run_sql "SELECT $1" | tail -1) == t ]]; do sleep 0.1; done; }

# post_call STATUS PATH MEMBERS posts a JSON object, and prints the reservation id, if any.
post_call() {
    local status
    status=$(curl --silent --noproxy '*' --output "$temp_directory/response" --write-out '%{http_code}' \
        --header 'authorization: Bearer caller-secret' --data "{$3}" "http://$http_addr/v1/$2")
    if [[ $status != "$1" ]]; then
        echo "$2 {$3}: status $status, expected $1: $(<"$temp_directory/response")" >&2
        exit 1
    fi
    sed -n 's/.*"reservation_id": *"\([^"]*\)".*/\1/p' "$temp_directory/response"
}

# reserve_tokens USER REQUEST_ID LABELS TOKENS [MEMBERS] sets id. The default ttl is an hour.
reserve_tokens() {
    id=$(post_call 200 reserve "\"user\":\"$1\",\"request_id\":\"$2\",\"labels\":{$3},\"estimate\":{\"tokens\":$4},${5:-\"ttl\":\"3600s\"}")
}
settle_usage() { post_call 200 settle "\"reservation_id\":\"$id\",\"usage\":{$1}"; }
spend_tokens() { reserve_tokens "$@" && settle_usage "\"tokens\":$4"; }

chat='"feature":"chat","model":"large","tenant":"acme"'
upper_case='"feature":"models","model":"Vendor/Big"'
lower_case='"feature":"models","model":"vendor/big"'

run_ration migrate
set_clock 2027-01-02T12:00Z
"$binary" serve --grpc-addr "$RATION_ADDR" --http-addr "$http_addr" \
    --caller-keys backend:caller-secret --admin-keys operator:admin-secret &
server_pid=$!
curl --silent --noproxy '*' --fail --retry 30 --retry-all-errors --retry-delay 1 --output /dev/null "http://$http_addr/readyz"

# Version 1 applies 2,000 limits to every call.
{
    printf 'x-limit: &limit {unit: requests, window: day, max: 1}\nlimits:\n'
    printf '  l%d: *limit\n' {1..2000}
} >"$temp_directory/large.yaml"
run_ration policy apply "$temp_directory/large.yaml"
run_ration policy apply policy.yaml

# History that is pruned. The lifetime counter outlives it.
run_ration grant --limit credit --label tenant=acme --amount 10 --id invoice-1
spend_tokens ann pruned "$chat" 700
wait_until "count(*) = 1 FROM ration.denials"
set_clock 2027-01-11T12:00Z
run_ration prune --before 2027-01-05

# Closed reservations and records, on the previous day and on the last.
spend_tokens ann yesterday "$chat" 300
set_clock 2027-01-12T19:00Z
reserve_tokens ann settled "$chat" 100
settle_usage '"input_tokens":50,"output_tokens":20,"cache_read_tokens":7,"cache_write_tokens":3'
reserve_tokens ann refunded "$chat" 100
post_call 200 refund "\"reservation_id\":\"$id\""
reserve_tokens ann expired "$chat" 40 '"ttl":"60s"'
reserve_tokens ann corrected "$chat" 40 '"ttl":"60s"'
set_clock 2027-01-12T19:30Z
wait_until "count(*) = 2 FROM ration.ledger WHERE state = 'expired'"
settle_usage '"tokens":25'
post_call 200 record '"user":"ann","request_id":"recorded","labels":{'"$chat"'},"usage":{"tokens":11},"occurred_at":"2027-01-11T15:00:00Z"'
spend_tokens 'zo\u00eb \"\n' escaped "$lower_case"',"note":"tab\t<&>"' 1

# Both alerts fire for bob, and a call of his is denied.
spend_tokens bob alerted "$chat" 1000
post_call 429 reserve '"user":"bob","labels":{'"$chat"'},"estimate":{"tokens":1}' >/dev/null

# Operators' changes.
run_ration override --limit day --user carol --max 20 --until 2027-02-01
run_ration override --limit rolling --user carol --max unlimited
run_ration grant --limit credit --label tenant=acme --amount 5 --id invoice-2
run_ration grant --limit day --user ann --amount 500 --id bonus
run_ration adjust --limit week --user ann --set-used 77 --id import
run_ration pause --user mallory
run_ration pause --label tenant=blocked

# One model in two spellings.
spend_tokens dave upper-case "$upper_case" 100
spend_tokens dave lower-case "$lower_case" 200
run_ration override --limit model-day --label model=Vendor/Big --max 2000
run_ration override --limit user-model-rolling --user dave --label model=Vendor/Big --max 3000
run_ration grant --limit user-model-day --user dave --label model=Vendor/Big --amount 50 --id model-bonus

# From here on the charges stay out of the sums, because a session holds the lock of ration.fold.
wait_until "count(*) = 0 FROM ration.unfolded"
exec {lock_session}> >(psql "$RATION_DATABASE_URL" --no-psqlrc --quiet >/dev/null)
echo "SELECT pg_advisory_lock('ration.unfolded'::regclass::oid::bigint), pg_advisory_lock(0, 1);" >&"$lock_session"
wait_until "count(*) = 1 FROM pg_locks WHERE locktype = 'advisory' AND (classid, objid) = (0, 1)"

set_clock 2027-01-12T20:00Z
spend_tokens erin not-summed "$chat"',"plan":"Pro"' 60
spend_tokens frank zoned '"feature":"zoned"' 600
spend_tokens grace job '"feature":"jobs"' 100

# Open reservations.
reserve_tokens ann open "$chat" 100
reserve_tokens ann 019bb3ca-8a00-7000-8000-0123456789ab "$chat" 10
reserve_tokens ann extended "$chat" 10
post_call 200 extend "\"reservation_id\":\"$id\",\"estimate\":{\"tokens\":30},\"ttl\":\"7200s\""
reserve_tokens erin parent "$chat"',"plan":"Pro"' 0
reserve_tokens erin child "$chat"',"plan":"Pro"' 20 "\"ttl\":\"3600s\",\"parent_id\":\"$id\""
reserve_tokens dave open-upper-case "$upper_case" 40
reserve_tokens frank open-zoned '"feature":"zoned"' 50
reserve_tokens grace open-job '"feature":"jobs"' 70

wait_until "count(*) > 0 FROM ration.denials WHERE NOT shadow"
run_ration audit
kill "$server_pid"
wait "$server_pid"
wait_until "count(*) = 0 FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'ration'"
exec {lock_session}>&-

mkdir -p views
for view in usage ledger events daily_usage denials; do
    run_sql "SELECT * FROM ration.$view AS v ORDER BY v::text COLLATE \"C\"" >"views/$view.txt"
done
# The test has no psql, so the dump has neither COPY nor backslash commands.
pg_dump "$RATION_DATABASE_URL" --schema=ration --no-owner --no-privileges --no-comments --rows-per-insert=1000 |
    grep -Ev '^\\(un)?restrict ' | gzip -9n >dump.sql.gz
