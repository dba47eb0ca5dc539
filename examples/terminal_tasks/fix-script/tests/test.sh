#!/bin/sh
gives() {
    expected=$1
    shift
    if [ "$(sh /app/sum.sh "$@")" = "$expected" ]; then echo 1; else echo 0; fi
}
several=$(gives 9 2 -3 10)
none=$(gives 0)
echo "{\"reward\": $((several * none)), \"several\": $several, \"none\": $none}" | tee /logs/verifier/reward.json
