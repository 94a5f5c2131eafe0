from datetime import UTC, datetime

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlflow_conformal import InputError
from mlflow_conformal.series.window_policy import parse_window

ZONES = [
    "UTC",
    "Europe/Paris",
    "America/New_York",
    "Asia/Kolkata",
    "America/Sao_Paulo",
    "Australia/Lord_Howe",
]


def window_of(time, size, zone="UTC"):
    calendar = parse_window(size, zone)
    number = calendar.number(datetime.fromisoformat(time))
    return calendar.start(number).isoformat(), calendar.start(number + 1).isoformat()


@pytest.mark.parametrize(
    ("time", "size", "zone", "start", "end"),
    [
        ("2025-06-08T23:59:59Z", "1w", "UTC", "2025-06-02T00:00:00+00:00", "2025-06-09T00:00:00+00:00"),
        ("2025-06-09T00:00:00Z", "1w", "UTC", "2025-06-09T00:00:00+00:00", "2025-06-16T00:00:00+00:00"),
        ("2024-02-29T12:00:00Z", "1mo", "UTC", "2024-02-01T00:00:00+00:00", "2024-03-01T00:00:00+00:00"),
        ("2025-11-20T00:00:00Z", "3mo", "UTC", "2025-10-01T00:00:00+00:00", "2026-01-01T00:00:00+00:00"),
        (
            "2025-10-26T12:00:00Z",
            "1d",
            "Europe/Paris",
            "2025-10-26T00:00:00+02:00",
            "2025-10-27T00:00:00+01:00",
        ),
        (
            "2025-01-01T00:00:00Z",
            "1h",
            "Asia/Kolkata",
            "2025-01-01T05:00:00+05:30",
            "2025-01-01T06:00:00+05:30",
        ),
        ("1969-12-31T23:00:00Z", "1d", "UTC", "1969-12-31T00:00:00+00:00", "1970-01-01T00:00:00+00:00"),
    ],
)
def test_edges_lie_on_the_calendar(time, size, zone, start, end):
    assert window_of(time, size, zone) == (start, end)


def test_the_hour_that_a_clock_change_repeats_is_two_windows():
    first, second = (window_of(f"2025-10-26T0{hour}:30:00Z", "1h", "Europe/Paris") for hour in (0, 1))
    assert first == ("2025-10-26T02:00:00+02:00", "2025-10-26T02:00:00+01:00")
    assert second == ("2025-10-26T02:00:00+01:00", "2025-10-26T03:00:00+01:00")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    near=st.sampled_from(
        ["2025-03-30", "2025-10-26", "2025-11-02", "2018-02-18", "2018-11-04", "2025-04-05"]
    ),
    minutes=st.lists(st.integers(-600, 1_500), min_size=1, max_size=20),
    size=st.sampled_from(["15min", "1h", "2h", "6h", "1d", "2d", "1w", "1mo"]),
    zone=st.sampled_from(ZONES),
)
def test_each_time_is_inside_its_window_even_at_a_clock_change(near, minutes, size, zone):
    times = pd.Series(pd.Timestamp(near, tz=UTC) + pd.to_timedelta(minutes, "min"))
    calendar = parse_window(size, zone)
    for time, number in zip(times, calendar.numbers(times).tolist(), strict=True):
        assert calendar.start(number) <= time < calendar.start(number + 1)


@pytest.mark.parametrize("size", ["0", "-5", "0d", "5h", "7min", "1m", "daily", "", 1.5, True])
def test_a_size_that_fits_no_calendar_is_refused(size):
    with pytest.raises(InputError, match="window must be"):
        parse_window(size, "UTC")
