#!/bin/sh
# Validates every file in this folder. A validator that is not installed counts as a failure.
set -u
cd "$(dirname "$0")" || exit
status=0

check() {
    if ! command -v "$1" >/dev/null; then
        echo "NOT RUN  $1 is not installed"
        status=1
    elif "$@"; then
        echo "ok       $*"
    else
        echo "FAILED   $*"
        status=1
    fi
}

check hadolint Dockerfile

export TRUETALLY_JWT_SECRET=only-for-validation
if command -v docker-compose >/dev/null; then
    check docker-compose --file compose.yaml config --quiet
else
    check docker compose --file compose.yaml config --quiet
fi

check kubernetes-validate --strict kubernetes/*.yaml
check promtool check rules prometheus/alerts.yaml
check promtool test rules prometheus/alerts.test.yaml

scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT

# The dashboard's queries, as rules that promtool can parse.
python3 - grafana/dashboard.json >"$scratch/queries.yaml" <<'PYTHON' || status=1
import json, sys

panels = json.load(open(sys.argv[1]))["panels"]
queries = [target["expr"] for panel in panels for target in panel["targets"]]
rules = [
    {"record": f"query{number}", "expr": query.replace("$__rate_interval", "5m")}
    for number, query in enumerate(queries)
]
print(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
PYTHON
check promtool check rules "$scratch/queries.yaml"

# systemd-analyze insists that the program exists, and it need not be installed here.
for unit in systemd/*.service; do
    sed 's|/opt/truetally/bin/truetally|/bin/true|' "$unit" >"$scratch/${unit##*/}"
done
check systemd-analyze verify --recursive-errors=no "$scratch"/*.service

exit "$status"
