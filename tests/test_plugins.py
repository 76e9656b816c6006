"""Plug-ins from a user's file or package, on the command line."""

import pytest

from acd import register_benchmark, register_family, register_method
from acd.families.idefics3 import Idefics3Family
from acd.methods.registry import METHODS
from acd.models.spec import FAMILIES, ModelSpec
from acd.scoring import BENCHMARKS
from acd.utils.errors import InputError
from acd.utils.json_files import read_json
from acd.utils.registry import _load_entry_points
from acd.utils.writing import write_json

from helpers import run_cli

PLUGIN_SOURCE = '''
from torch.nn.functional import cross_entropy
from acd import register_benchmark, register_method
from acd.benchmark import QuestionBenchmark
from acd.methods import TokenLossMethod

@register_method("scaled")
class Scaled(TokenLossMethod):
    class Options(TokenLossMethod.Options):
        loss_scale: float = 1.0
        """A factor for the loss."""

    def compute_token_losses(self, logits, labels):
        return self.options.loss_scale * cross_entropy(logits, labels, reduction="none")

@register_benchmark("my-length")
class Length(QuestionBenchmark):
    max_new_tokens = 4

    class Options(QuestionBenchmark.Options):
        max_length_allowed: int = 0

    def score_response(self, response, row):
        return len(response) <= self.options.max_length_allowed
'''


@pytest.fixture(autouse=True)
def restore_registries():
    originals = [(registry, dict(registry)) for registry in (METHODS, BENCHMARKS)]
    yield
    for registry, original in originals:
        registry.clear()
        registry.update(original)


@pytest.fixture
def plugin_path(tmp_path):
    (tmp_path / "my_plugin.py").write_text(PLUGIN_SOURCE)
    return tmp_path / "my_plugin.py"


def test_method_options_are_recorded_and_identify_run(plugin_path, model_directory, demo_settings, tmp_path, capsys):
    settings = {"plugin": plugin_path, "method": "scaled", "model": model_directory, "limit": 2}
    settings |= {name: demo_settings[name] for name in ("data", "images")}
    run_cli("train", out=tmp_path / "default", **settings)
    run_cli("train", out=tmp_path / "double", loss_scale=2, **settings)
    assert read_json(tmp_path / "double/log.jsonl")["loss"] == 2 * read_json(tmp_path / "default/log.jsonl")["loss"]
    assert read_json(tmp_path / "default/run.json")["settings"]["loss_scale"] == 1
    with pytest.raises(SystemExit, match=r"loss_scale was 2\.0, now 1\.0"):
        run_cli("train", out=tmp_path / "double", **settings)
    with pytest.raises(SystemExit, match="did you mean 'loss_scale'"):
        run_cli("train", out=tmp_path / "other", loss_scal=2, **settings)
    run_cli("list")
    assert "--loss-scale 1.0: A factor for the loss." in capsys.readouterr().out


def test_benchmark_works_in_eval_ablation_and_report(
    plugin_path, model_directory, demo_settings, tmp_path, monkeypatch
):
    monkeypatch.setenv("ACD_PLUGINS", str(plugin_path))
    data = tmp_path / "scenes/questions.json"
    write_json(data, [{"image": "26.png", "question": question} for question in ("What is this?", "Why?")])
    run_cli("eval", "my-length", model=model_directory, data=data, max_length_allowed=99, out=tmp_path / "runs/eval")
    scores = read_json(tmp_path / "runs/eval/scores.json")
    assert (scores["score"], scores["about"]["options"]) == (100, "max_length_allowed=99")

    settings = {name: demo_settings[name] for name in ("data", "images")}
    run_cli(
        "ablate", model=model_directory, limit=1, benchmarks=f"my-length={data}", out=tmp_path / "runs/eps", **settings
    )
    assert read_json(tmp_path / "runs/eps/results.json")["arms"][2]["measures"]["my-length.accuracy"] == [0, 0, 0]
    run_cli("report", tmp_path / "runs", out=tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert page.count("<h2>my-length</h2>") == 2  # scores under different options are not compared
    assert "incomplete" not in page


def test_entry_point_of_installed_package_is_loaded(plugin_path, tmp_path, monkeypatch):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[acd.plugins]\nmine = my_plugin\n")
    monkeypatch.syspath_prepend(tmp_path)
    _load_entry_points.cache_clear()
    assert METHODS.get_class("scaled").__module__ == "my_plugin"


def test_registered_family_takes_precedence(model_directory, monkeypatch):
    monkeypatch.setitem(FAMILIES, "idefics3", list(FAMILIES["idefics3"]))
    built_in_key = ModelSpec.resolve(model_directory).feature_cache_key

    @register_family("idefics3")
    class MyFamily(Idefics3Family):
        pass

    spec = ModelSpec.resolve(model_directory, image_splitting=False)
    assert type(spec.family) is MyFamily
    assert spec.feature_cache_key != built_in_key


def test_registration_rejects_taken_name_and_wrong_class():
    with pytest.raises(InputError, match="'acd' is already registered"):
        register_method("acd")(type("Mine", (METHODS["plain"],), {"__module__": "mine"}))
    with pytest.raises(InputError, match="must subclass Benchmark"):
        register_benchmark("mine")(dict)
