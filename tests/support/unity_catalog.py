"""A stand-in for a Databricks workspace, which MLflow's own clients talk to through Databricks' SDK.

Tracking is MLflow's real server behind Databricks' documented rules on paths and quotas. The registry is
written here, from the client's protocol and the documented rules on names, tags and searches. Runs keep their
artifacts in a local folder, and there are no permissions.
"""

import contextlib
import logging
import os
import posixpath
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest

from tests.support.components import free_port
from tests.support.stores import using_store, wait_until_healthy

FOLDERS = ("/Shared", "/Users/ada")
QUOTAS = {"params": 1_600, "metrics": 1_000_000}
_REGISTRY = "/api/2.0/mlflow/unity-catalog/"
_PAGE = 2


@contextlib.contextmanager
def running_workspace(database, folder):
    """Give the address of a stand-in, and point this process and its children at it."""
    port = free_port()
    command = [sys.executable, "-m", __name__, str(port), f"sqlite:///{database}", str(folder)]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=log, stderr=log)
    try:
        address = wait_until_healthy(f"http://127.0.0.1:{port}", process)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("DATABRICKS_HOST", address)
            patch.setenv("DATABRICKS_TOKEN", "only for this test")
            # No profile of the developer's is read, and the SDK looks for no other way to sign in.
            patch.setenv("DATABRICKS_CONFIG_FILE", str(folder / "absent"))
            patch.setenv("DATABRICKS_AUTH_TYPE", "pat")
            with using_store("databricks"):
                yield address
    finally:
        process.kill()
        process.wait()


class RefusalError(Exception):
    pass


def require(condition, message, code="INVALID_PARAMETER_VALUE"):
    if not condition:
        raise RefusalError(code, message)


def found(things, key):
    require(key in things, f"{key} does not exist.", "RESOURCE_DOES_NOT_EXIST")
    return things[key]


def tagged(tags, key, value):
    require(len(key) <= 255 and not re.search(r"[.,\-=/:]", key), f"Tag name {key} is not valid.")
    require(len(value) <= 1_000, f"The value of the tag {key} is too long.")
    require(len(tags := {**tags, key: value}) <= 50, "A securable holds 50 tags at most.")
    return tags


class Registry:
    """Each method answers the request of its name, such as POST model-versions/set-tag."""

    def __init__(self):
        self.models = {}

    def answer(self, method, path, body):
        if path.endswith("repository-enabled"):
            return {}
        if "name" in body:
            body["name"] = body["name"].lower()
            require(body["name"].count(".") == 2, "Bad model name: please specify all three levels.")
        name = re.sub("[-/]", "_", path.removeprefix("registered-").removeprefix("model-"))
        return getattr(self, f"{name}_{method.lower()}" if name == "models_alias" else name)(**body) or {}

    def _version(self, name, version):
        return found(found(self.models, name)["versions"], str(version))

    def models_create(self, name, **_):
        require(name not in self.models, f"{name} already exists.", "RESOURCE_ALREADY_EXISTS")
        self.models[name] = {"at": time.time_ns() // 10**6, "aliases": {}, "versions": {}, "made": 0}
        return self.models_get(name)

    def models_get(self, name):
        model = found(self.models, name)
        aliases = [{"alias": alias, "version": version} for alias, version in model["aliases"].items()]
        tags = [{"key": key, "value": value} for key, value in model.get("tags", {}).items()]
        facts = {"creation_timestamp": model["at"], "description": model.get("description", "")}
        return {"registered_model": {"name": name, "aliases": aliases, "tags": tags, **facts}}

    def models_update(self, name, description):
        found(self.models, name)["description"] = description
        return self.models_get(name)

    def models_set_tag(self, name, key, value):
        model = found(self.models, name)
        model["tags"] = tagged(model.get("tags", {}), key, value)

    def models_search(self, **_):
        return {"registered_models": [self.models_get(name)["registered_model"] for name in self.models]}

    def models_alias_post(self, name, alias, version):
        self.models[name]["aliases"][alias] = self._version(name, version)["version"]

    def models_alias_get(self, name, alias):
        return self.versions_get(name, found(found(self.models, name)["aliases"], alias))

    def versions_create(self, name, tags=(), **given):
        model, held = found(self.models, name), {}
        for tag in tags:
            held = tagged(held, **tag)
        model["made"] += 1
        number = str(model["made"])
        model["versions"][number] = {
            **{key: given[key] for key in ("source", "run_id", "description", "model_id") if key in given},
            "name": name,
            "version": number,
            "creation_timestamp": time.time_ns() // 10**6,
            "status": "PENDING_REGISTRATION",
            "tags": held,
        }
        return self.versions_get(name, number)

    def versions_finalize(self, name, version):
        self._version(name, version)["status"] = "READY"
        return self.versions_get(name, version)

    def versions_get(self, name, version):
        held = self._version(name, version)
        return {"model_version": {**held, "tags": [{"key": k, "value": v} for k, v in held["tags"].items()]}}

    def versions_update(self, name, version, description):
        self._version(name, version)["description"] = description
        return self.versions_get(name, version)

    def versions_delete(self, name, version):
        self._version(name, version)
        del self.models[name]["versions"][version]

    def versions_search(self, filter="", page_token="0", **_):
        require(name := re.fullmatch(r"name\s*=\s*'([^']+)'", filter), "Filter by name='model_name' only.")
        versions, start = list(found(self.models, name[1].lower())["versions"].values()), int(page_token)
        return {
            "model_versions": [{**each, "tags": []} for each in versions[start : start + _PAGE]],
            "next_page_token": str(start + _PAGE) if start + _PAGE < len(versions) else "",
        }

    def versions_set_tag(self, name, version, key, value):
        held = self._version(name, version)
        held["tags"] = tagged(held["tags"], key, value)

    def versions_delete_tag(self, name, version, key):
        self._version(name, version)["tags"].pop(key, None)

    def versions_generate_temporary_credentials(self, name, version, **_):
        self._version(name, version)
        return {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}


class Tracking:
    """Refuses what Databricks would, and leaves the rest to MLflow's server."""

    def __init__(self):
        self.params, self.metrics = {}, Counter()

    def check(self, path, body):
        if path == "experiments/create":
            require(body["name"].startswith("/"), "An experiment name must be an absolute path.")
            # Databricks takes this spelling, and then knows the experiment by the other only.
            body["name"] = re.sub("^/Workspace/", "/", body["name"])
            parent = posixpath.dirname(body["name"])
            require(parent in FOLDERS, f"Parent directory {parent} does not exist.", "NOT_FOUND")
        elif path == "experiments/get-by-name":
            require(body["experiment_name"].startswith("/"), "An experiment name must be an absolute path.")
        elif path == "runs/create":
            require(body.get("experiment_id", "0") != "0", "There is no default experiment.")
        elif path.startswith("runs/log-"):
            run = body.get("run_id")
            params = [body] if path == "runs/log-parameter" else body.get("params", ())
            keys = self.params.get(run, set()) | {each["key"] for each in params}
            steps = self.metrics[run] + (path == "runs/log-metric") + len(body.get("metrics", ()))
            require(len(keys) <= QUOTAS["params"], "Too many params in this run.", "QUOTA_EXCEEDED")
            if steps > self.metrics[run]:
                require(steps <= QUOTAS["metrics"], "Too many metric steps in this run.", "QUOTA_EXCEEDED")
            self.params[run], self.metrics[run] = keys, steps


def model_files(request, files):
    """Answer for the storage of versions' files, which clients reach by signed addresses."""
    if request.path.startswith("/api/2.0/fs/create-"):
        return {"url": f"{request.host_url}signed{request.json['path']}"}
    if request.path.startswith("/signed/"):
        path = request.path.removeprefix("/signed")
        if request.method == "PUT":
            files[path] = request.get_data()
        return found(files, path) if request.method == "GET" else {}
    folder = request.path.removeprefix("/api/2.0/fs/directories").rstrip("/") + "/"
    inside = {folder + path.removeprefix(folder).split("/")[0] for path in files if path.startswith(folder)}
    require(inside, f"{folder} is no directory.", "NOT_FOUND")
    return {
        "contents": [
            {"path": path, "is_directory": path not in files, "file_size": len(files.get(path, ""))}
            for path in inside
        ]
    }


def serve(port, database, folder):
    os.environ.update(_MLFLOW_SERVER_FILE_STORE=database, _MLFLOW_SERVER_ARTIFACT_ROOT=f"{folder}/artifacts")
    from flask import request
    from mlflow.server import app

    registry, tracking, files, one_at_a_time = Registry(), Tracking(), {}, threading.Lock()

    @app.before_request
    def answer():
        if request.path.startswith(("/api/2.0/fs/", "/signed/")):
            return model_files(request, files)
        body = request.get_json(force=True, silent=True) or request.args.to_dict()
        if request.path == "/quotas":
            QUOTAS.update(body)
            return QUOTAS
        if request.path.startswith(_REGISTRY):
            return registry.answer(request.method, request.path.removeprefix(_REGISTRY), body)
        return tracking.check(request.path.removeprefix("/api/2.0/mlflow/"), body)

    @app.errorhandler(RefusalError)
    def refuse(error):
        code, message = error.args
        return {"error_code": code, "message": message}, 404 if re.search("NOT_", code) else 400

    def in_turn(environ, respond, handle=app.wsgi_app):
        with one_at_a_time:
            return handle(environ, respond)

    app.wsgi_app = in_turn
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app.run("127.0.0.1", int(port))


if __name__ == "__main__":
    serve(*sys.argv[1:])
