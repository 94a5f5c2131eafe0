"""The conformal model: schema, base model, recalibrator and scores."""
