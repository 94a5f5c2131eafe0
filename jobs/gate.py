"""Promote a version if it passes the gate. Copy this file and change the limits.

Usage: python gate.py models:/NAME/VERSION HOLDOUT

The store is the one in MLFLOW_TRACKING_URI. Exits 0 on a pass, 3 on a refusal, 4 on too little evidence.
"""

import argparse
import sys

import mlflow_conformal as mc


def main() -> int:
    parser = argparse.ArgumentParser(description="Promote a version if it passes the gate.")
    parser.add_argument("model_uri")
    parser.add_argument("holdout", help="labelled rows that neither training nor calibration used")
    arguments = parser.parse_args()
    try:
        decision = mc.gate(arguments.model_uri, arguments.holdout, alias="champion", width_margin=0.1)
    except mc.InputError as error:
        parser.error(str(error))
    print(decision.to_markdown())
    return decision.exit_code


if __name__ == "__main__":
    sys.exit(main())
