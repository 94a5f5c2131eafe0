import pytest

from mlflow_conformal import InputError, limits
from mlflow_conformal.monitoring.schedule import load_monitors


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "jobs.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_monitors(path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_option_decides_what_a_value_means(load, encoding):
    text = (
        "monitors: [{model: 01, data: a}]\r\ndefaults:\r\n  tolerance: 1e-2\r\n  drift: yes\r\n"
        "  segment: [no, 2024-01-01, 12:30, 'null', région]\r\n"
    )
    (entry,) = load(text.encode(encoding))
    assert (entry.model, entry.options.alarms.tolerance, entry.options.diagnosis.drift) == ("01", 0.01, True)
    assert entry.options.diagnosis.segment == ("no", "2024-01-01", "12:30", "null", "région")


def test_a_null_undoes_a_default_and_an_empty_file_is_refused(load):
    (entry,) = load("defaults: {time: ts}\nmonitors:\n- model: a\n  data: b\n  time:\n")
    assert entry.options.windows.time is None
    with pytest.raises(InputError, match="must hold settings, got none"):
        load("# nothing yet\n")


def test_anchors_share_settings_and_own_keys_win(load):
    entries = load("monitors:\n- &first {model: a, data: rows}\n- {model: b, <<: *first}\n")
    assert [(each.model, each.data) for each in entries] == [("a", "rows"), ("b", "rows")]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(40))
FAULTS = {
    "monitors: [{tolerence: 1}]": "monitors[0].tolerence is not a known key. Did you mean 'tolerance'?",
    "monitors: [{modle: a}]": "Did you mean 'model'? monitors[0].model is required",
    "zzz: 1": "zzz is not a known key. Choose from 'defaults', 'monitors'.",
    "monitors: [{tolerance: much}]": "monitors[0].tolerance must be a number, at least 0 and at most 0.5",
    "monitors: [{model: a, data: b, labels: c}]": "monitors[0]: labels needs the column",
    "monitors: [{model: a, data: b, labels: [c], id: d}]": "labels must be one path or URL",
    "monitors: [{model: a, data: b, min_labels: }]": "a whole number, at least 1, got nothing",
    "monitors: [a]": "monitors[0] must be keys with values, got 'a'",
    "- a": "must hold keys with values, got a list",
    "jobs: []\nnamed: {}\njobs: []": "got 'jobs' again on line 3",
    "jobs: []\n---\njobs: []": "expected a single document",
    "jobs:\n\t- a": "not valid YAML (line 2",
    "jobs: *absent": "undefined alias",
    "jobs: &me [*me]": "32 levels of nesting",
    "jobs: !!python/name:os.getcwd ''": "no YAML tag",
    "jobs: !!int 1": "no YAML tag",
    "? [a]\n: b": "A key must be text",
    "<<: a": "<< takes a mapping or a list of them",
    "[" * 5000: "32 levels of nesting",
    CHAIN: "32 levels of nesting",
    BOMB: "200,000 values",
    "#" * (limits.YAML_BYTES + 1): "1,048,576 bytes",
    "jobs: é".encode("latin-1"): "Save it as UTF-8",
}


@pytest.mark.parametrize(("content", "message"), FAULTS.items(), ids=range(len(FAULTS)))
def test_a_fault_is_named_with_its_file_and_place(load, content, message):
    with pytest.raises(InputError, match=r"jobs\.yaml: ") as caught:
        load(content)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    "content", ["monitors: [https://h/SECRET]", "jobs: [https://h/SECRET", "hook: SECRET"]
)
def test_a_secret_is_not_quoted(load, content):
    with pytest.raises(InputError) as caught:
        load(content)
    assert "SECRET" not in str(caught.value)


def test_a_missing_file_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        load_monitors(tmp_path / "absent.yaml")
