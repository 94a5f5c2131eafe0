"""Messages out: the channels that carry an alert to people. What to send, and when, is decided above."""

from mlflow_conformal.notify.channel import Channel, DeliveryError
from mlflow_conformal.notify.destinations import open_channels, send_test

__all__ = ["Channel", "DeliveryError", "open_channels", "send_test"]
