"""A scheduled job: python jobs/monitor.py MODEL_URI DATA TIME_COLUMN

Exits 3 while an alert is firing. It is safe to retry, and to run on data that overlaps the last run's.
"""

import sys

import mlflow_conformal as mc


def announce(notice: mc.Notice) -> None:
    """Called once for each change in an alert. Or pass slack=True, pagerduty=True, webhook= or email=."""
    print(f"{notice.alert.state}: {notice.alert.message} {notice.url}")


def main(model_uri: str, data: str, time: str) -> int:
    result = mc.monitor(model_uri, data, time=time, window="1d", label_delay="7d", on_alert=announce)
    print(result.message, *result.notes, sep="\n")
    return result.exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if len(sys.argv) == 4 else __doc__)
