"""A model whose stream a test makes healthy or not day by day, and a record of what it tells people."""

from pathlib import Path

import mlflow

import mlflow_conformal as mc
from tests.support.monitored import day, rows


class Paged:
    def __init__(self, uri):
        self.uri, self.days, self.notices = uri, 0, []

    def job(self, noise=None, days=2, **keywords):
        """Run a job on so many new days; with no ``noise``, on the last day again."""
        self.days += days if noise else 0
        if noise:
            self.rows = rows(days, first=self.days - days, noise=noise)
        usual = {"time": "ts", "as_of": day(self.days), "on_alert": self.notices.append}
        return mc.monitor(self.uri, self.rows, **usual | keywords)

    @property
    def heard(self):
        return [(each.alert.kind, each.alert.state) for each in self.notices]


def report(run_id):
    return Path(mlflow.MlflowClient().download_artifacts(run_id, "report.html", ".")).read_text()


def version(name="m", number="1"):
    return mlflow.MlflowClient().get_model_version(name, number)
