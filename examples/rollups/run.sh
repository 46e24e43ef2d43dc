#!/bin/sh
# Makes a rollup and asks it about other dates, with the projector running and with it killed.
# It writes to the collection example_orders, of TRUETALLY_URI or else of the local MongoDB.
# Usage, in the Python environment that has Truetally: examples/rollups/run.sh [ORDERS]
set -eu
cd "$(dirname "$0")"
TRUETALLY_URI=${TRUETALLY_URI:-$(truetally local start)}
export TRUETALLY_URI

ask() {
    truetally aggregate example_orders spring.json
    truetally aggregate example_orders spring.json --json | python3 compare.py spring.json
}

python3 shop.py "${1:-300000}"
truetally rollup create example-sales example_orders sales.js --by channel

printf '\nWith the projector running:\n'
truetally run &
projector=$!
trap 'kill "$projector"' EXIT
python3 shop.py 500
ask

printf '\nWith the projector killed:\n'
kill -KILL "$projector"
trap - EXIT
python3 shop.py 500
ask
