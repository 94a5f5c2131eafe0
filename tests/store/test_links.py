import pytest

from mlflow_conformal.store.hosting import run_url, version_link

RUN = "/#/experiments/1/runs/r?workflowType=machine_learning"
DATABRICKS_RUN = "/ml/experiments/1/runs/r"


@pytest.mark.parametrize(
    ("uri", "url"),
    [
        ("https://me:secret@mlflow.example.com/team/", f"https://mlflow.example.com/team{RUN}"),
        ("sqlite:///mlflow.db", f"http://127.0.0.1:5000{RUN}"),
        ("postgresql+pg8000://me:secret@db.example.com/mlflow", f"http://127.0.0.1:5000{RUN}"),
        ("databricks", ""),
        ("databricks://profile", ""),
        ("arn:aws:sagemaker:eu-west-1:000000000000:mlflow-tracking-server/team", ""),
    ],
)
def test_a_link_leads_to_the_stores_own_ui_or_is_left_out(uri, url, monkeypatch):
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: uri)
    assert run_url("1", "r") == url
    monkeypatch.setenv("MLFLOW_CONFORMAL_UI_URL", "https://ui.example.com/")
    assert run_url("1", "r") == f"https://ui.example.com{DATABRICKS_RUN if 'databricks' in uri else RUN}"


@pytest.mark.parametrize(
    ("uri", "url"), [("databricks", f"https://team.example.com{DATABRICKS_RUN}"), ("databricks://other", "")]
)
def test_the_host_variable_is_not_taken_for_a_profiles_workspace(uri, url, monkeypatch):
    monkeypatch.setattr("mlflow.get_tracking_uri", lambda: uri)
    monkeypatch.setenv("DATABRICKS_HOST", "team.example.com")
    assert run_url("1", "r") == url


@pytest.mark.parametrize(
    ("workspace", "end"), [("default", "learning"), ("team-a", "learning&workspace=team-a")]
)
def test_a_link_names_its_workspace(workspace, end, monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", workspace)
    assert run_url("1", "r").endswith(end) and version_link("m", "1").endswith(end)
