"""The steps of a monitoring job."""
