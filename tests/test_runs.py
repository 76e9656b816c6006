"""Run metadata, and the protection of a run's output directory."""

import pytest

from acd.config.training import ACDConfig
from acd.runs import FORMAT_VERSION, get_identity_fields, open_run, read_run
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.writing import write_json


def start_run(directory):
    with open_run(directory, "train", ACDConfig(out=directory), {"records": "0123"}, {}):
        return read_run(directory)


def test_training_never_overwrites_another_run(run_training, model_directory, records):
    expected = run_training(lr=1e-3)
    with pytest.raises(InputError, match="lr was 0.001, now 0.01"):
        run_training(lr=1e-2)
    with pytest.raises(InputError, match="records differs"):
        run_training(lr=1e-3, records=records[1:])
    with pytest.raises(InputError, match="already contains config.json"):
        run_training(model_directory)
    assert run_training(lr=1e-3) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the file is empty"),
        ('{"format": 1,\n"kind"', "line 2: not valid JSON"),
        ("[]", "not written by acd"),
        ('{"format": 1}', r"invalid run metadata \(kind: Field required"),
        (f'{{"format": {FORMAT_VERSION + 1}}}', "written by a newer acd"),
    ],
)
def test_open_run_reports_and_preserves_invalid_run_json(tmp_path, content, message):
    path = tmp_path / "run.json"
    path.write_text(content)
    with pytest.raises(InputError, match=f"run.json.*{message}"):
        start_run(tmp_path)
    assert path.read_text() == content


def test_read_run_names_mistyped_field(tmp_path):
    start_run(tmp_path)
    path = tmp_path / "run.json"
    write_json(path, read_json(path) | {"inputs": ["0123"]})
    with pytest.raises(InputError, match=r"run.json: invalid run metadata \(inputs: .*dictionary"):
        read_run(tmp_path)


@pytest.mark.parametrize(("name", "value"), [("full", True), ("max_pixels", 1024), ("beta", 0.2), ("span_weight", 2)])
def test_identity_includes_new_field_only_when_set(tmp_path, name, value):
    assert name not in get_identity_fields(ACDConfig(out=tmp_path))
    assert get_identity_fields(ACDConfig(out=tmp_path, **{name: value}))[name] == value
