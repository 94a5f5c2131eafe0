"""Teams on one real server with MLflow's basic authentication, each account with the rights in the docs."""

import contextlib
import shutil

import mlflow
import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

import mlflow_conformal as mc
from mlflow_conformal.monitoring.status import status
from tests.support.crashing import without_pictures
from tests.support.monitored import command, register, rows
from tests.support.stores import running_server, using_store

pytestmark = pytest.mark.slow

PASSWORD = "only for this test"
SETTINGS = f"""[mlflow]
default_permission = NO_PERMISSIONS
database_uri = sqlite:///users.db
admin_username = admin
admin_password = {PASSWORD}
authorization_function = mlflow.server.auth:authenticate_request_basic_auth
auth_cache_ttl_seconds = 600
"""


@contextlib.contextmanager
def guarded_server(database, folder, *flags):
    from mlflow.server.auth.client import AuthServiceClient

    (folder / "auth.ini").write_text(SETTINGS)
    variables = {
        "MLFLOW_AUTH_CONFIG_PATH": str(folder / "auth.ini"),
        "MLFLOW_FLASK_SERVER_SECRET_KEY": PASSWORD,
    }
    backend = f"sqlite:///{shutil.copy(database, folder)}"
    with (
        running_server(backend, folder, "--app-name", "basic-auth", *flags, **variables) as url,
        using_store(url),
        contextlib.chdir(folder),
        without_pictures(),
    ):
        yield AuthServiceClient(url)


@contextlib.contextmanager
def signed_in(user, password=PASSWORD):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_USERNAME", user)
        patch.setenv("MLFLOW_TRACKING_PASSWORD", password)
        yield


def train(name, seed):
    rows(20, seed=seed).drop(columns=["id", "ts"]).to_csv("rows.csv", index=False)
    return ["train", "rows.csv", "--target", "y", "--name", name]


def watch(name, data, **keywords):
    return mc.monitor(f"models:/{name}@champion", data, time="ts", window="1d", **keywords)


def test_three_accounts_with_the_least_rights_work_beside_another_team(empty_database, tmp_path, capsys):
    holdout, notices = rows(20, seed=7), []
    with guarded_server(empty_database, tmp_path) as admin:
        with signed_in("admin"):
            for user in ("neighbour", "trainer", "monitor", "gate"):
                admin.create_user(user, PASSWORD)
        with signed_in("neighbour"):
            assert command(capsys, *train("theirs", 1))[0] == 0
        with signed_in("trainer"):
            assert [command(capsys, *train("ours", seed))[0] for seed in (2, 3)] == [0, 0]
        with (
            signed_in("gate", "a wrong password"),
            pytest.raises(mc.JobError, match="accept the credentials"),
        ):
            mc.gate("models:/ours/1", holdout)
        with signed_in("gate"), pytest.raises(mc.JobError, match="lacks READ on the registered model"):
            mc.gate("models:/ours/1", holdout)

        with signed_in("admin"):
            admin.grant_user_permission("gate", "registered_model", "ours", "EDIT")
            admin.grant_user_permission("monitor", "registered_model", "ours", "READ")
        with signed_in("gate"), pytest.raises(mc.JobError, match="lacks EDIT on the model's experiments"):
            mc.gate("models:/ours/1", holdout)
        with signed_in("admin"):
            for title in ("conformal/ours", "conformal-records/ours"):
                experiment = mlflow.get_experiment_by_name(title).experiment_id
                for user in ("gate", "monitor"):
                    admin.grant_user_permission(user, "experiment", experiment, "EDIT")
        with signed_in("gate"):
            assert mc.gate("models:/ours/1", holdout).promoted

        # Without the right to mark a version, a monitor still records and alerts.
        with signed_in("monitor"):
            unmarked = watch("ours", rows(2, each=1000, noise=3), on_alert=notices.append)
        assert sum("lacks EDIT on the model's versions" in note for note in unmarked.notes) == 1
        with signed_in("admin"):
            role = admin.create_role("default", "marks versions")
            admin.add_role_permission(role.id, "registered_model_version", "*", "EDIT")
            admin.assign_role("monitor", role.id)
        with signed_in("monitor"):
            watch("ours", rows(2, each=1000, noise=3))
            assert "coverage_under" in MlflowClient().get_model_version("ours", "1").tags["conformal.alerts"]
            mended = watch("ours", rows(6, each=1000, first=2), on_alert=notices.append)
            tags = MlflowClient().get_model_version("ours", "1").tags
            assert [series.model for series in status().monitors] == ["models:/ours/1"]
            with pytest.raises(mc.JobError, match="EDIT to change it"):
                mc.gate("models:/ours/1", holdout, alias="staging")
        assert not [note for note in mended.notes if "Could not" in note]
        assert (tags["conformal.status"], tags["conformal.alerts"]) == ("ok", "none")
        assert [each.alert.state for each in notices if each.alert.kind == "coverage_under"] == [
            "firing",
            "resolved",
        ]

        with signed_in("gate"):
            assert mc.gate("models:/ours/2", holdout, compare=False).promoted
            assert (mc.rollback("ours").model, mc.rollback("ours", to=1).notes) == ("models:/ours/1", ())
        with signed_in("admin"):
            admin.create_user("reader", PASSWORD)
            admin.grant_user_permission("reader", "registered_model", "ours", "READ")
            for title in ("conformal/ours", "conformal-records/ours"):
                experiment = mlflow.get_experiment_by_name(title).experiment_id
                admin.grant_user_permission("reader", "experiment", experiment, "READ")
        with signed_in("reader"):
            tried = watch("ours", rows(14, noise=3), dry_run=True, adapt=True)
            assert tried.timeline and not [note for note in tried.notes if "Could not" in note]
            assert len(mc.history("models:/ours@champion")) == 8
            with pytest.raises(mc.JobError, match="lacks EDIT"):
                mc.silence("ours", until="1h", reason="Not mine to say")
        with signed_in("gate"):
            assert mc.silence("ours", until="1h", reason="Deploy").notes == mc.retire("ours").notes == ()
        with signed_in("neighbour"):
            assert mc.monitor("models:/theirs/1", rows(2), time="ts").new_windows == 2
            assert [series.model for series in status().monitors] == ["models:/theirs/1"]
            with pytest.raises(MlflowException, match="403"):
                MlflowClient().get_run(mended.run_id)


def test_a_workspace_has_its_own_history_and_links(empty_database, tmp_path, monkeypatch):
    with guarded_server(empty_database, tmp_path, "--enable-workspaces"), signed_in("admin"):
        results = []
        for workspace in ("team-a", "team-b"):
            mlflow.create_workspace(workspace)
            monkeypatch.setenv("MLFLOW_WORKSPACE", workspace)
            mlflow.set_experiment("training")
            results.append(mc.monitor(register(), rows(2), time="ts"))
        description = MlflowClient().get_model_version("m", "1").description
    assert [(each.new_windows, each.url.rpartition("&")[2]) for each in results] == [
        (2, "workspace=team-a"),
        (2, "workspace=team-b"),
    ]
    assert "&workspace=team-b)" in description and "![" not in description
