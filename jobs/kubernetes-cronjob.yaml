# Monitor every hour, on Kubernetes 1.31 or newer.
#
# Build the image in a checkout of mlflow-conformal, from this Dockerfile:
#   FROM python:3.13-slim
#   COPY . /src
#   RUN pip install --no-cache-dir "/src[drift]" psycopg2-binary
#
# Then:
#   kubectl create configmap conformal-monitors --from-file=monitors.yaml
#   kubectl create secret generic conformal-monitor --from-file=monitor.env
#   kubectl apply -f kubernetes-cronjob.yaml
#
# MLFLOW_TRACKING_URI must be a server. The shell reads monitor.env, since --from-env-file would keep its quotes.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: conformal-monitor
spec:
  schedule: "17 * * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 3000
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Bad input will be just as bad on a second try.
          - action: FailJob
            onExitCodes:
              operator: In
              values: [2]
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
          containers:
            - name: monitor
              image: registry.example.com/your-team/mlflow-conformal:2.0.0
              workingDir: /config
              # Exit code 3 means that the job worked and an alert is firing.
              command:
                - sh
                - -c
                - |
                  set -a && . "$SETTINGS" || exit 2
                  mlflow-conformal run monitors.yaml || { code=$?; [ $code -eq 3 ] || exit $code; }
              env:
                - {name: SETTINGS, value: /secrets/monitor.env}
                # The user has no entry in the image's /etc/passwd.
                - {name: HOME, value: /tmp}
                - {name: USER, value: monitor}
              resources:
                requests: {cpu: "1", memory: 1Gi}
                limits: {memory: 4Gi}
              securityContext:
                allowPrivilegeEscalation: false
              volumeMounts:
                - {name: config, mountPath: /config, readOnly: true}
                - {name: secrets, mountPath: /secrets, readOnly: true}
          volumes:
            - name: config
              configMap:
                name: conformal-monitors
            - name: secrets
              secret:
                secretName: conformal-monitor
