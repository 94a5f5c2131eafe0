# Alert rules for the metrics of `mlflow-conformal status --prometheus`. List this file under `rule_files`.
groups:
  - name: mlflow-conformal
    rules:
      - alert: ConformalAlert
        expr: conformal_alerts{silenced="false"} > 0
        annotations:
          summary: "{{ $labels.model }} v{{ $labels.version }} ({{ $labels.stream }}): {{ $labels.kind }}"
          description: "`mlflow-conformal status --json` has the alert's message and the link to its report."

      - alert: ConformalMonitorStopped
        expr: conformal_status{status="stopped"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The monitor of {{ $labels.model }} v{{ $labels.version }} ({{ $labels.stream }}) has stopped"
          description: "Look at its scheduler's log. If it was meant to stop, run `mlflow-conformal retire`."

      - alert: ConformalHistoryMissing
        expr: conformal_status{status="missing"} == 1
        labels: {severity: warning}
        annotations:
          summary: "The monitoring history of {{ $labels.model }} is missing"
          description: "`mlflow-conformal status` prints how to restore it."

      # A new holder of an alias is unmonitored until the next job, so this waits longer than a daily one.
      - alert: ConformalServedUnmonitored
        expr: conformal_status{status="unmonitored"} == 1
        for: 2d
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} v{{ $labels.version }} holds an alias, and no job monitors it"

      # The textfile collector and the Pushgateway go on serving the last figures that they were given.
      # This assumes that `status` runs every few minutes.
      - alert: ConformalStatusStale
        expr: time() - conformal_status_timestamp_seconds > 30 * 60
        labels: {severity: warning}
        annotations:
          summary: "`mlflow-conformal status` has not run for 30 minutes, so its figures are out of date"

      - alert: ConformalStatusAbsent
        expr: absent(conformal_status_timestamp_seconds)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus has no metrics from `mlflow-conformal status`"
