"""Only what MLflow documents is used, so that its next release breaks nothing here."""

import ast
import re
from pathlib import Path

import mlflow_conformal

DOCUMENTED = {
    "mlflow",
    "mlflow.artifacts",
    "mlflow.entities",
    "mlflow.exceptions",
    "mlflow.models",
    "mlflow.types",
    "mlflow.types.schema",
}
# MLflow has no documented way to give an evaluator's picture, or to pause autologging and then restore it.
UNLISTED = {"mlflow.models.evaluation.artifacts", "mlflow.utils.autologging_utils"}


def test_no_private_module_or_name_of_mlflow_is_imported():
    used = set()
    for path in Path(mlflow_conformal.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                used |= {(each.name, "") for each in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {(node.module, each.name) for each in node.names}
    ours = {(module, name) for module, name in used if module.split(".")[0] == "mlflow"}
    assert {module for module, _ in ours} - DOCUMENTED == UNLISTED
    assert [name for _, name in ours if name.startswith("_")] == []


def test_no_private_member_of_another_librarys_object_is_used():
    paths = Path(mlflow_conformal.__file__).parent.rglob("*.py")
    used, ours = set(), set()
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.FunctionDef | ast.AnnAssign):
            ours.add(getattr(node, "name", None) or ast.unparse(node.target))
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            used.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            used.add(getattr(node.args[1], "value", ""))
    # XGBoost's wrapper takes a booster no other way. Python documents the other two.
    assert {each for each in used - ours if re.match("_[^_]", str(each))} <= {"_Booster", "_exit", "_replace"}
