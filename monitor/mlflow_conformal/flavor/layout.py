"""The names inside a saved model. Stored models rely on them, so none may change."""

# Of the flavor's entry in MLmodel.
VERSION = 1
FLAVOR = "conformal"
LOADER = "mlflow_conformal.flavor"
SETS_FLAVOR = "conformal_sets"

MLMODEL = "MLmodel"
SPEC = "conformal"
SETS = "sets.json"
CODE = "code"
BASE = "base"
QUANTILE_MODELS = ("lower", "upper")

# The tags of its version that a served model reads.
THRESHOLD_TAGS = ("conformal.threshold", "conformal.threshold_copy")
