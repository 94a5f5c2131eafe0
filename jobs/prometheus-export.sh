#!/bin/sh
# Write the fleet's metrics to a file for node_exporter's textfile collector. Run it every five minutes:
#   prometheus-export.sh /var/lib/prometheus/node-exporter/conformal.prom
#
# To use a Pushgateway, send that file afterwards. PUT also drops the monitors that are gone:
#   curl --fail -X PUT --data-binary @conformal.prom "$PUSHGATEWAY/metrics/job/mlflow-conformal"
set -u
file=$1

mlflow-conformal status --prometheus >"$file.$$"
code=$?
# Exit code 4 means that a history is missing, which the metrics say too. After a failure the old file
# stays, and its age raises ConformalStatusStale.
if [ $code -eq 0 ] || [ $code -eq 4 ]; then
    mv "$file.$$" "$file" || exit 1
else
    rm -f "$file.$$"
fi
exit $code
