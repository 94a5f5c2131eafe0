"""A gate's policy: read, fitted to one candidate, and stored."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlflow_conformal.errors import InputError
from mlflow_conformal.options.gating import Policy
from mlflow_conformal.settings_file import settings_in
from mlflow_conformal.stats.reference import Reference
from mlflow_conformal.validation import parse_options


def read_policy(path: Path | None, given: Mapping[str, Any]) -> Policy:
    """Return the policy in a YAML file, if any, with each ``given`` value in place of its key."""
    stated = {}
    if path is not None:
        with settings_in(path) as document:
            stated = asdict(parse_options(Policy, document))
    return parse_options(Policy, {**stated, **given})


def for_candidate(policy: Policy, reference: Reference) -> Policy:
    """Return a policy with the defaults that depend on the candidate's alpha filled in."""
    if reference.task == "regression":
        for name in ("by_class", "max_brier"):
            if getattr(policy, name):
                raise InputError(f"{name} is for classifiers, got a regressor. Leave it out.")
    if policy.by_class and reference.promise.positive is not None:
        raise InputError(f"by_class needs a rate for each class, and {reference.promise.name} is of one.")
    margin = policy.coverage_margin or round(0.3 * reference.alpha, 12)
    for name, given in (("coverage_margin", margin), ("segment_margin", policy.segment_margin or 0)):
        if given >= 1 - reference.alpha:
            raise InputError(
                f"{name} must be below the target of {1 - reference.alpha:g}, got {given:g}. "
                "Set a smaller one."
            )
    return replace(
        policy,
        coverage_margin=margin,
        segment_margin=policy.segment_margin or 2 * margin,
        # A binary model that knows nothing gives both classes on a share 1 - 2 alpha of the rows.
        max_full_share=policy.max_full_share or max(0.5, round(1 - 2.5 * reference.alpha, 12)),
    )


def stored_policy(policy: Policy) -> dict[str, Any]:
    """Return a policy as a decision records it. Its hash tells a retry from a new request."""
    stored = {**asdict(policy), "segment": list(policy.segment)}
    # At their defaults, later settings must leave the hash what it was before they existed.
    later = {"accept_improvement": False, "min_label_share": Policy.min_label_share}
    return {key: value for key, value in stored.items() if key not in later or value != later[key]}
