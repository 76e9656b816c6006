"""`METHODS` is the only table that a training method needs an entry in."""

import pytest

from acd import ACDConfig, ACDTrainer
from acd.config.experiments import AblationConfig
from acd.methods.dual_update import DualUpdate
from acd.trainer import METHODS
from acd.utils.errors import InputError


class CustomUpdate(DualUpdate):
    pass


def test_registered_subclass_trains_like_dual_update(run_training, monkeypatch):
    monkeypatch.setitem(METHODS, "custom", CustomUpdate)
    settings = {"eps": 1e-2, "delta": 2, "lr": 1e-2, "epochs": 2}
    # The subclass runs first, so it cannot rely on signs that its parent cached.
    subclass_directory, subclass_log = run_training("subclass", method="custom", **settings)
    parent_directory, parent_log = run_training("parent", method="acd", **settings)

    assert [row["contrast"] > 0 for row in subclass_log] == [True, True]
    assert subclass_log == parent_log
    for filename in ("attack.json", "adapter_model.safetensors"):
        assert (subclass_directory / filename).read_bytes() == (parent_directory / filename).read_bytes()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "blank", "eps": 0.1}, "eps=0.1 is not used by method='blank'; it applies to: acd, random$"),
        ({"method": "plain", "delta": 2.0}, "delta=2.0 is not used by method='plain'"),
        (
            {"method": "acd", "beta": 0.2},
            "beta=0.2 is not used by method='acd'; it applies to: dpo, mdpo, povid, rlhf-v$",
        ),
        ({"method": "povid", "span_weight": 2.0}, "span_weight=2.0 is not used by method='povid'"),
        ({"method": "unknown"}, "unknown method 'unknown'; choose from acd, acd-plus, "),
    ],
)
def test_trainer_rejects_invalid_method_options(model_directory, records, tmp_path, settings, message):
    config = ACDConfig(out=tmp_path / "run", **settings)
    with pytest.raises(InputError, match=message):
        ACDTrainer(model_directory, config, records)


def test_ablation_config_rejects_other_methods():
    with pytest.raises(InputError, match="method must be 'acd', got 'plain'"):
        AblationConfig(method="plain")
