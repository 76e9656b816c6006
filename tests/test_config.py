"""Parsing and documentation of config fields."""

import pytest

from acd.config.evaluation import EvalConfig
from acd.config.experiments import AblationConfig, LogitsConfig, StudyConfig, TableConfig
from acd.config.training import ACDConfig
from acd.runs import get_identity_fields
from acd.utils.errors import InputError

STUDY_PATHS = {"data": "a.json", "images": "images", "held_out": "b.json", "chair": "c.json"}


def parse_model_paths(value):
    return [path for _, path in TableConfig(models=value).models]


def test_model_paths_keep_brackets_and_commas(tmp_path):
    directory = tmp_path / "lr=1,eps=2"
    directory.mkdir()
    for value in (str(directory), {"name": str(directory)}):
        assert parse_model_paths(value) == [str(directory)]
    for value in ("runs/a (1), runs/b[2]", "[runs/a (1),runs/b[2]]"):
        assert parse_model_paths(value) == ["runs/a (1)", "runs/b[2]"]
    for value in (["a,b", "[c]"], "['a,b', '[c]']"):
        assert parse_model_paths(value) == ["a,b", "[c]"]


@pytest.mark.parametrize("config_class", [ACDConfig, EvalConfig, TableConfig, StudyConfig, LogitsConfig])
def test_every_field_has_description(config_class):
    assert [name for name, field in config_class.model_fields.items() if not field.description] == []


def test_experiment_configs_dump_in_field_order():
    study_config = StudyConfig(**STUDY_PATHS)
    for config in (AblationConfig(), TableConfig(), study_config):
        assert list(config.model_dump())[: len(config.field_order)] == config.field_order


@pytest.mark.parametrize(
    ("seeds", "expected"),
    [(None, (5,)), (2, (5, 6)), ("2", (5, 6)), ("3, 0", (3, 0)), ("[2]", (2,)), ([0], (0,)), (range(2), (0, 1))],
)
def test_seeds_are_a_count_or_a_list(seeds, expected):
    config = AblationConfig(seed=5, seeds=seeds, skip_missing_images=True)
    assert config.training_seeds == expected
    assert AblationConfig(**config.model_dump(mode="json")).training_seeds == expected
    assert get_identity_fields(config) == get_identity_fields(AblationConfig(seed=5))


@pytest.mark.parametrize("seeds", [0, "-1", "", "1,1", "a,b", [0, -1], True, 1.5])
def test_invalid_seeds_are_rejected(seeds):
    with pytest.raises(InputError, match=r"^seeds="):
        AblationConfig(seeds=seeds)


def test_study_accepts_seeds_or_repeats():
    assert StudyConfig(**STUDY_PATHS).training_seeds == (0, 1, 2)
    assert StudyConfig(**STUDY_PATHS, repeats=2).training_seeds == (0, 1)
    assert StudyConfig(**STUDY_PATHS, seeds="4,7").training_seeds == (4, 7)
    with pytest.raises(InputError, match="repeats=3 contradicts seeds=2"):
        StudyConfig(**STUDY_PATHS, repeats=3, seeds=2)
