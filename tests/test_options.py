"""One validator for Python keywords, flags and YAML."""

import inspect
import re
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest

import mlflow_conformal as mc
from mlflow_conformal import InputError
from mlflow_conformal.options.monitoring import MonitorOptions
from mlflow_conformal.options.rows import declared
from mlflow_conformal.validation import parse_options

SWITCHES = [each.name for each in declared(MonitorOptions) if each.type is bool]
EXPORTS = [getattr(module, name) for module in (mc, mc.stats, mc.plots) for name in module.__all__]
PUBLIC = [*filter(inspect.isfunction, EXPORTS), mc.ConformalModel.predict, mc.Report.reliability]


def parsed(**given):
    return parse_options(MonitorOptions, given)


@pytest.mark.parametrize("name", SWITCHES)
def test_text_that_says_false_is_false_and_other_text_is_refused(name):
    assert parsed(**{name: "false"}) == parsed(**{name: np.False_}) == parsed() != parsed(**{name: "true"})
    with pytest.raises(InputError, match=f"{name} must be true or false"):
        parsed(**{name: "never"})


@pytest.mark.parametrize("name", ["label_delay", "max_silence"])
def test_a_capital_m_is_neither_months_nor_minutes(name):
    with pytest.raises(InputError, match=f"{name} '1M' is ambiguous"):
        parsed(**{name: "1M"})
    assert parsed(**{name: "1m"}) == parsed(**{name: "1MIN"}) == parsed(**{name: timedelta(minutes=1)})


def test_values_are_parsed_alike_from_text_and_from_python():
    common = {"time": "ts", "timezone": "Europe/Paris"}
    text = parsed(**common, since="2025-06-03 14:00", min_labels="30", tolerance="0.03", segment="a")
    since = datetime(2025, 6, 3, 12, tzinfo=UTC)
    assert text == parsed(**common, since=since, min_labels=np.int64(30), tolerance=0.03, segment=["a"])
    assert (text.windows.since, str(text.windows.window), text.diagnosis.segment) == (since, "1d", ("a",))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"min_labels": 0}, "min_labels must be a whole number, at least 1, got 0. Try 20."),
        ({"min_labels": True}, "min_labels must be a whole number, at least 1, got True."),
        ({"min_labels": 2.5}, "got 2.5."),
        ({"false_alarm": "nan"}, "false_alarm must be a number, above 0 and below 1, got 'nan'. Try 0.05."),
        ({"decimal": "comma"}, "decimal must be '.' or ',', got 'comma'."),
        ({"column": "lower"}, "column must be a mapping of names to values, got 'lower'. Write it as in"),
        ({"time": ["a", "b"]}, "time must be text that is not empty, got a list."),
        ({"windw": "1d", "drift": 2}, "Did you mean 'window'? drift must be true or false, got 2."),
    ],
)
def test_a_fault_gives_the_rule_the_value_and_the_remedy(given, message):
    with pytest.raises(InputError) as caught:
        parsed(**given)
    assert message in str(caught.value)


@pytest.mark.parametrize("given", [{"pagerduty": "SECRET"}, {"min_labels": "https://h/SECRET"}])
def test_a_secret_is_not_quoted(given):
    with pytest.raises(InputError) as caught:
        parsed(**given)
    assert "SECRET" not in str(caught.value)


def test_only_the_options_that_bear_on_the_figures_make_another_restatement():
    others = [{"window": "1w"}, {"label_delay": "7d"}, {"tolerance": 0.03}, {"segment": "a"}, {"adapt": True}]
    assert len({parsed(time="t", **each).digest for each in [{}, *others]}) == 6
    assert parsed(time="t", slack=True, fail_on="none", as_of="2025-01-01").digest == parsed(time="t").digest


@pytest.mark.parametrize("function", PUBLIC, ids=lambda function: function.__qualname__)
def test_a_public_function_documents_each_of_its_arguments(function):
    described = inspect.getdoc(function).partition("\nArgs:\n")[2].partition("\n\n")[0]
    named = [
        name for line in re.findall(r"^    (\w[\w, ]*): \w*\S", described, re.M) for name in line.split(", ")
    ]
    assert sorted(named) == sorted(set(inspect.signature(function).parameters) - {"self"})
