"""The names inside a saved model. Stored models rely on them, so none may change."""

FLAVOR = "conformal"
LOADER = "mlflow_conformal.flavor"

MLMODEL = "MLmodel"
SPEC = "conformal"
CODE = "code"
BASE = "base"
QUANTILE_MODELS = ("lower", "upper")
