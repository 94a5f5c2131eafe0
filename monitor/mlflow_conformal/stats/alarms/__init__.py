"""The sequential alarms. ``stats.watch`` runs them together."""
