"""The jobs: read, measure, judge, record."""
