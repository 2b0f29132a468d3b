#!/usr/bin/env bash
# usage: scsi-conformance.sh iscsi://HOST/IQN/LUN
# Runs libiscsi's suite, which OVERWRITES the LUN, and prints a verdict for each test. It is stricter than
# the suite: a test that prints SKIPPED is skipped, and one that gives no verdict has failed.
set -euo pipefail
tests=$(iscsi-test-cu -l | grep -E '^ALL\.\w+\.\S+$')
for suite in $(cut -d. -f1,2 <<<"$tests" | uniq); do
  echo "Suite $suite"
  timeout 60 stdbuf -o0 iscsi-test-cu --dataloss -t "$suite" "$1" 2>&1 || true
done | awk -v tests="$tests" '
  /^Suite ALL/ { suite = $2 }
  /^Suite ALL|Run Summary/ { name = "" }
  match($0, /  Test: [^ ]+/) { name = suite "." substr($0, RSTART + 8, RLENGTH - 8); skipped = 0 }
  name != "" && /\[SKIPPED\]/ && !/(^|\.\.\.)passed/ { skipped = 1 }
  name != "" && /(^|\.\.\.)FAILED/ { name = "" }
  name != "" && /(^|\.\.\.)passed/ { verdict[name] = skipped ? "skipped" : "passed"; name = "" }
  END {
    count = split(tests, all, "\n")
    for (i = 1; i <= count; i++) print (all[i] in verdict) ? verdict[all[i]] : "failed", all[i]
  }'
