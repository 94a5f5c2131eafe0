"""Where a value can mean two things, the rest of the source or a flag decides; never a guess."""

from datetime import UTC, date, datetime

import pandas as pd
import pytest

from mlflow_conformal.errors import InputError
from mlflow_conformal.sources import parse_time
from tests.support.reading import read_column, save, shrink, utc


@pytest.fixture(autouse=True, params=[1, 1000], ids=["row by row", "at once"])
def _chunking(request, monkeypatch):
    shrink(monkeypatch, request.param, 5 * request.param)


def times(*values, **options):
    return read_column(pd.DataFrame({"x": values}), "time", **options)


def test_another_row_settles_day_and_month():
    assert times("03/04/2025", "13/04/2025") == [utc("2025-04-03"), utc("2025-04-13")]
    assert times("03/04/2025", "04/13/2025") == [utc("2025-03-04"), utc("2025-04-13")]
    assert times("04/04/2025") == [utc("2025-04-04")]


def test_another_file_settles_day_and_month(tmp_path):
    save(tmp_path / "a.csv", "x,y\n03/04/2025,1\n")
    save(tmp_path / "b.csv", "x,y\n13/04/2025,1\n")
    assert read_column(tmp_path, "time") == [utc("2025-04-03"), utc("2025-04-13")]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["04/04/2025", "03/04/2025"], r"row 2, .*'03/04/2025'.*--time-format day-first or month-first"),
        (["13/04/25"], "--time-format day-first or year-first"),
        (["13/04/2025", "04/13/2025"], "row 2, .*another order"),
        (["2025-02-30"], "'2025-02-30' is not a time"),
        (["2025-03-04 25:00"], "is not a time"),
        (["2025-03-04 10:00 IST"], "is not a time"),
        (["now"], "is not a time"),
        ([45720], "excel"),
        ([True], "is not a date"),
    ],
)
def test_times_that_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        times(*values)


@pytest.mark.parametrize(
    ("value", "form", "expected"),
    [
        ("03/04/2025", "%d/%m/%Y", "2025-04-03"),
        ("03/04/2025", "month-first", "2025-03-04"),
        ("25/04/03", "year-first", "2025-04-03"),
        ("2025-04-03 10:00", "%d/%m/%Y", "2025-04-03 10:00"),
        ("03/04/2025 10:00 +0200", "%d/%m/%Y %H:%M %z", "2025-04-03 08:00"),
        (2025040310, "%Y%m%d%H", "2025-04-03 10:00"),
        (45720.4270833333, "excel", "2025-03-04 10:15"),
        (86_400, "epoch-s", "1970-01-02"),
        (1741083300.25, None, "2025-03-04 10:15:00.25"),
        (1741083300000.0, None, "2025-03-04 10:15"),
        (1741083300123456789, None, "2025-03-04 10:15:00.123456"),
        (0, None, "1970-01-01"),
        (20250304, None, "2025-03-04"),
        (202503041015, None, "2025-03-04 10:15"),
        ("2025-03", None, "2025-03-01"),
        ("2025-03-04T10:15:00.123456789Z", None, "2025-03-04 10:15:00.123456"),
        (date(2025, 3, 4), None, "2025-03-04"),
    ],
)
def test_time_forms(value, form, expected):
    assert times(value, time_format=form) == [utc(expected)]


@pytest.mark.parametrize("value", ["04/13/2025", "today"])
def test_a_value_that_does_not_fit_the_stated_format(value):
    with pytest.raises(InputError, match=r"row 2.*does not fit --time-format"):
        times("NA", value, time_format="%d/%m/%Y")


def test_the_zone_applies_only_to_times_without_one():
    values = ["2025-07-01 12:00", "2025-07-01T12:00Z", "1751371200", datetime(2025, 7, 1, 12), "n/a"]
    assert times(*values, timezone="Europe/Paris") == [
        *(utc(f"2025-07-01 {hour}:00") for hour in (10, 12, 12, 10)),
        None,
    ]
    assert times(pd.Timestamp("2025-01-01"), timezone="Asia/Tokyo") == [utc("2024-12-31 15:00")]


def test_daylight_saving():
    assert times("2025-10-26 00:30Z", "2025-10-26 02:30+01:00", timezone="Europe/Paris") == [
        utc("2025-10-26 00:30"),
        utc("2025-10-26 01:30"),
    ]
    with pytest.raises(InputError, match=r"row 2, .*occurs twice in Europe/Paris.*UTC offset"):
        times("2025-10-26 01:30", "2025-10-26 02:30", timezone="Europe/Paris")
    with pytest.raises(InputError, match="does not exist in Europe/Paris"):
        times("2025-03-30 02:30", timezone="Europe/Paris")


def test_a_day_without_a_midnight_starts_when_it_starts():
    assert times("2025-09-07", timezone="America/Santiago") == [utc("2025-09-07 04:00")]


@pytest.mark.parametrize(
    ("value", "zone"), [("9999-12-31 23:59:59", "America/Lima"), ("0001-01-01", "Asia/Tokyo")]
)
def test_placeholder_dates_stay_within_the_calendar(value, zone):
    [time] = times(value, timezone=zone)
    assert time.to_pydatetime().year == int(value[:4])


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("x;y\n1.234;a\n2,5;b\n", [1234, 2.5]),
        ("x;y\n1.234;a\n2.5;b\n", [1.234, 2.5]),
        ("x;y\n1,234;a\n1,234,567;b\n", [1234, 1234567]),
        ("x;y\n1.234;1\n7;0,5\n", [1234, 7]),
        ("x;y\n1,234;1\n7;0.5\n", [1234, 7]),
        ("x\ty\n1,234\t1\n7\t0,5\n", [1.234, 7]),
        ("x,y\n1.234,a\n7,b\n", [1.234, 7]),
    ],
)
def test_other_values_settle_the_decimal_mark(content, expected, tmp_path):
    assert read_column(save(tmp_path / "rows.csv", content), "number") == expected


@pytest.mark.parametrize(
    ("content", "with_point", "with_comma"),
    [
        ("x;y\n7;a\n1.234;b\n", 1.234, 1234),
        ('x,y\n7,a\n"1,234",b\n', 1234, 1.234),
        ('x,y\n7,"1,2"\n1.234,"3,4"\n', 1.234, 1234),
    ],
)
def test_the_flag_settles_the_decimal_mark(content, with_point, with_comma, tmp_path):
    path = save(tmp_path / "rows.csv", content)
    with pytest.raises(InputError, match=r"row 2, column 'x': '1.234'.*--decimal"):
        read_column(path, "number")
    assert read_column(path, "number", decimal=".") == [7, with_point]
    assert read_column(path, "number", decimal=",") == [7, with_comma]


def test_two_decimal_marks_in_a_column_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"row 2.*'2,5' is not a number with the decimal mark '\.'"):
        read_column(save(tmp_path / "rows.csv", "x;y\n1.5;a\n2,5;b\n"), "number")


@pytest.mark.parametrize(
    "value", ["2025-04-13 02:00", "13/04/2025 02:00", "2025-04-13T00:00Z", datetime(2025, 4, 13, 2)]
)
def test_a_setting_that_is_a_time(value):
    parsed = parse_time(value, timezone="Europe/Paris", setting="as_of")
    assert parsed == datetime(2025, 4, 13, tzinfo=UTC) and parsed.tzinfo is UTC


@pytest.mark.parametrize("value", ["03/04/2025", "soon", "", 5, pd.NaT, "2025-10-26 02:30"])
def test_a_setting_that_is_no_clear_time(value):
    with pytest.raises(InputError, match=r"^as_of "):
        parse_time(value, timezone="Europe/Paris", setting="as_of")
