"""A model with several versions, whose alias is moved and monitored day by day."""

import uuid
from dataclasses import dataclass
from datetime import datetime, timedelta
from unittest import mock

import mlflow
import pandas as pd

import mlflow_conformal as mc

# Imported before any test replaces `load_model`, or the gate would keep the stand-in.
import mlflow_conformal.gating.gate
from mlflow_conformal.monitoring import recording
from tests.support.candidates import draw
from tests.support.histories import START, Watched

HOLDOUT = draw("regression", 3000, 100)


@dataclass
class Lineage:
    """Each job takes the days after those of the job before it, unless it says which is ``first``."""

    name: str
    day: int = 0

    def monitor(self, where="@champion", *, noise=0.95, days=2, first=None, **keywords):
        first = self.day if first is None else first
        self.day = max(self.day, first + days)
        rows = pd.concat(
            draw("regression", 1000, [5, day], noise=noise).assign(
                at=START + pd.Timedelta(days=day, hours=12)
            )
            for day in range(first, first + days)
        )
        return Watched(self.name).monitor(rows, f"models:/{self.name}{where}", **keywords)

    def gate(self, version, **keywords):
        return mc.gate(f"models:/{self.name}/{version}", HOLDOUT, target="y", compare=False, **keywords)

    def move_by_hand(self, version, alias="champion"):
        mlflow.MlflowClient().set_registered_model_alias(self.name, alias, str(version))

    def version(self, number):
        return mlflow.MlflowClient().get_model_version(self.name, str(number))

    @property
    def model(self):
        return mlflow.MlflowClient().get_registered_model(self.name)

    @property
    def shown(self):
        """What MLflow's table of models says."""
        return tuple(self.model.tags.get(key) for key in ("conformal.status", "conformal"))


def shifted_clock(module, shift):
    class Shifted(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + shift

    return mock.patch.object(module, "datetime", Shifted)


def days_ago(days):
    """Have the jobs that run now say that they ran earlier."""
    return shifted_clock(recording, -timedelta(days=days))


def lineage(versions=1, name=None):
    model = Watched(name or f"m{uuid.uuid4().hex[:8]}")
    mlflow.MlflowClient().create_registered_model(model.name)
    for number in range(1, versions + 1):
        model.add_version()
        mlflow.MlflowClient().update_model_version(model.name, str(number), "")
    return Lineage(model.name)
