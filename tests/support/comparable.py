"""Real data sets as drift and diagnosis see them: floats and categories."""

import pandas as pd

from tests.support.components import real_data

NOT_INPUTS = {
    "hour.csv": ["instant", "casual", "registered", "cnt"],
    "Occupancy_Estimation.csv": ["Room_Occupancy_Count"],
    "online_shoppers_intention.csv": ["Revenue"],
}


def real_inputs(name):
    frame = pd.read_csv(real_data(name)).drop(columns=NOT_INPUTS[name])
    numeric = pd.api.types.is_numeric_dtype
    return frame.astype({column: float if numeric(frame[column]) else "category" for column in frame})
