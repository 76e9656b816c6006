"""The study, on a tiny model with synthetic scenes and on the stored counts."""

import json
import shutil
from dataclasses import asdict
from functools import partial
from pathlib import Path
from random import Random
from statistics import fmean

import pandas as pd
import papermill
import pytest

from acd import evaluate, study
from acd.config.experiments import AblationConfig, StudyConfig
from acd.datasets.responses import Response
from acd.experiments.demo import create_demo_preset
from acd.experiments.presets import build_evaluations, get_column_titles
from acd.experiments.study import build_findings
from acd.experiments.trials import read_counts
from acd.findings import Findings
from acd.utils.errors import InputError
from acd.utils.hashing import hash_values
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from helpers import run_cli

ROOT = Path(__file__).parents[2]
CONTROL = "Control, δ = 0"


@pytest.fixture
def settings(model_directory, tmp_path):
    """Settings with two training records, three held-out images and three test images, of which POPE uses two."""
    preset = create_demo_preset(tmp_path / "scenes", train_count=2, test_count=6)
    annotations = list(read_json(preset["chair"]).items())
    pope_image_ids = dict(annotations[:2])
    pope_questions = read_json(preset["pope"] / "pope_random.json")
    paths = {name: tmp_path / f"{name}.json" for name in ("chair", "held_out", "pope")}
    write_json(paths["chair"], dict(annotations[:3]))
    write_json(paths["held_out"], dict(annotations[3:]))
    write_json(paths["pope"], [row for row in pope_questions if Path(row["image"]).stem in pope_image_ids])
    return {
        **{name: preset[name] for name in ("data", "images", "vocabulary")},
        **paths,
        "model": model_directory,
        "out": tmp_path / "out",
        "max_new_tokens": 3,
        "eps": "1e-5,0.1",
        "lr": "1e-3,1e-2",
        "repeats": 2,
    }


def generate_fake_responses(vlm, requests, max_new_tokens, batch_size, title, strategy, keys):
    """Return responses that depend on the weights. A random model's real responses would all have the same score."""
    words = ["No", *["very"] * 40, "sun", "tree", "house"]
    vcd_seed = strategy.seed if strategy.decoding == "vcd" else None
    responses = []
    for image, prompt in requests:
        rng = Random(hash_values(vlm.spec.digest, vcd_seed, image.digest, prompt))
        responses.append(Response(" ".join(rng.choices(words, k=rng.randint(1, 60)))))
    return responses


def measure_caption_length(settings, model, **options):
    paths = {"data": settings["chair"], "images": settings["images"], "vocabulary": settings["vocabulary"]}
    return evaluate("chair", model, **paths, **options).metrics["words"]


def get_caption_lengths(findings, arm_name):
    """Return the mean caption length of each seed of an arm."""
    return [measures["chair.words"] for measures in findings.seeds[arm_name]]


def test_study_completes_over_several_calls(settings, tmp_path, monkeypatch):
    monkeypatch.setattr("acd.evaluation.generate", generate_fake_responses)
    partial_findings = study(**settings, arms="acd-plus:1")
    assert [arm.name for arm in partial_findings.arms] == ["Base", "acd-plus"]
    assert not partial_findings.tuning
    assert "acd-plus:0" in partial_findings.missing
    assert "acd-plus:1" not in partial_findings.missing

    findings = study(**settings)
    assert not findings.missing
    assert len(findings.arms) == 11
    assert str(Findings.load(settings["out"])) == str(findings)
    selected_lr, selected_eps = (row["name"].split()[-1] for row in findings.tuning if row["chosen"])
    two_seed_arms = {name for name, seeds in findings.seeds.items() if len(seeds) == 2}
    assert two_seed_arms == {"acd-plus", CONTROL, "ACD at ε = 1e-05", f"ACD at ε = {selected_eps}"}

    # Each arm's scores are those of its model.
    measure_length = partial(measure_caption_length, settings)
    control_lengths = get_caption_lengths(findings, CONTROL)
    control_runs = sorted(settings["out"].glob(f"acd_delta-0_*lr-{selected_lr}_*"))
    assert control_lengths == list(map(measure_length, control_runs))
    assert len(set(map(measure_length, settings["out"].glob("acd_delta-0_*")))) == 3
    vcd_length = measure_length(settings["model"], vcd=True)
    assert get_caption_lengths(findings, "Base with VCD") == [vcd_length]
    assert vcd_length != measure_length(settings["model"])

    # Each arm is compared with the control on the same seeds.
    for arm in findings.arms[3:]:
        lengths = get_caption_lengths(findings, arm.name)
        expected_difference = fmean(lengths) - fmean(control_lengths[: len(lengths)])
        assert arm.minus_control["chair.words"].value == pytest.approx(expected_difference)

    # The counts alone reproduce the findings.
    shutil.copytree(settings["out"] / "counts", tmp_path / "copy/counts")
    monkeypatch.setattr("acd.experiments.trials.run_evaluations", None)
    assert str(study(**settings | {"out": tmp_path / "copy"})) == str(findings)


def test_stored_counts_reproduce_stored_results(demo_settings):
    """A renamed count reads as zero, so this also detects a change to the column names that the metrics use."""
    study_directory = ROOT / "data/study"
    # The metrics depend only on the counts, so the demo's files can stand in for the study's data.
    evaluations = build_evaluations(AblationConfig(**demo_settings))
    benchmarks = {name: evaluation.benchmark for name, evaluation in evaluations.items()}
    config = StudyConfig(data="unused", images="unused", held_out="unused", chair="unused")
    loaded_paths = set()

    def load_counts(directory_name, benchmarks, trial):
        path = study_directory / "counts" / directory_name / f"{trial.name}.csv"
        loaded_paths.add(path)
        return read_counts(path, benchmarks) if path.exists() else None

    findings = build_findings(
        config,
        caption="",
        column_titles=get_column_titles(evaluations),
        load_test_counts=partial(load_counts, "c8016775", benchmarks),
        load_held_out_counts=partial(load_counts, "033b72bb", {"chair": benchmarks["chair"]}),
    )

    actual = json.loads(json.dumps(asdict(findings)))
    expected = json.loads(json.dumps(asdict(Findings.load(study_directory))))
    for field in ("arms", "seeds", "tuning", "missing", "titles"):
        assert actual[field] == expected[field], field
    assert findings.missing == ["acd-plus:0", "acd-plus:1", "acd-plus:2", "povid:0"]
    assert set(filter(Path.exists, loaded_paths)) == set(study_directory.glob("counts/*/*.csv"))


@pytest.mark.parametrize("against", [None, "base", "control"])
def test_truncated_share_follows_caption_length(against):
    table = Findings.load().table(against)
    share_column = table.columns[table.columns.get_loc("Words a caption") + 1]
    assert share_column == "Truncated, %"
    assert table.loc["Base with VCD", share_column] == "100.0"


def test_study_rejects_default_token_limit_for_stored_study(settings):
    findings = study(**settings, arms="base")
    with pytest.raises(InputError, match="pass --max-new-tokens 3 to resume"):
        study(**settings | {"max_new_tokens": None}, arms="base")
    assert str(study(**settings, arms="base")) == str(findings)


def test_study_uses_one_pope_parser_for_old_and_new_counts(settings, monkeypatch):
    def answer_uppercase_no(vlm, requests, *arguments):
        return [Response("NO") for _ in requests]

    monkeypatch.setattr("acd.evaluation.generate", answer_uppercase_no)
    base, vcd = study(**settings, arms="vcd").arms
    assert base.measures["pope.yes_share"].value == 0
    (path,) = settings["out"].glob("counts/*/base.csv")
    pd.read_csv(path, index_col=0).filter(regex="^(?!.* lenient )").to_csv(path)

    base, vcd = study(**settings, arms="vcd").arms
    assert base.measures["pope.yes_share"].value == 100
    assert vcd.minus_base["pope.yes_share"] == (0, 0, 0)


def test_study_ignores_counts_of_other_model(settings, get_tiny_model, tmp_path):
    study(**settings, arms="vcd")
    shutil.copytree(settings["out"] / "counts", tmp_path / "other/counts")
    findings = study(**settings | {"out": tmp_path / "other", "model": get_tiny_model("llava")}, arms="base")
    assert "vcd:0" in findings.missing


def test_study_rejects_overlapping_splits(settings):
    with pytest.raises(InputError, match="is both a held-out image and a test image"):
        study(**settings | {"held_out": settings["chair"]})
    training_image = read_json(settings["data"])[0]["image"]
    write_json(settings["held_out"], {training_image: []})
    with pytest.raises(InputError, match="is both a training image and a held-out image"):
        study(**settings)
    assert not settings["out"].exists()


@pytest.mark.parametrize("arms", ["plus", "control:7", "vcd:1"])
def test_study_rejects_unknown_arm(settings, arms):
    with pytest.raises(SystemExit, match="expected ARM or ARM:SEED"):
        run_cli("study", **settings, arms=arms)


def test_notebook_runs_study_or_plots_stored_results(settings, tmp_path):
    study_parameters = {name: str(value) for name, value in settings.items()} | {"arms": "acd-plus:0"}
    for parameters, expected_caption in [(study_parameters, "trained on 2 records"), ({}, Findings.load().caption)]:
        notebook = papermill.execute_notebook(
            ROOT / "nbs/study.ipynb", tmp_path / "out.ipynb", parameters, progress_bar=False
        )
        outputs = []
        for cell in notebook.cells:
            outputs += cell.get("outputs", [])
        assert any(expected_caption in output.get("text", "") for output in outputs)
        assert any("image/png" in output.get("data", {}) for output in outputs)


def test_study_rejects_default_token_limit_for_copied_counts(settings):
    (settings["out"] / "counts").mkdir(parents=True)
    with pytest.raises(InputError, match="contains copied counts; pass the --max-new-tokens"):
        study(**settings | {"max_new_tokens": None}, arms="base")


def test_study_omits_mostly_empty_arm_and_requires_base(settings, monkeypatch):
    def replace_responses(empty_title):
        def generate_responses(evaluation, model, directory, title):
            return {item.key: Response("" if empty_title in title else "No sun") for item in evaluation.items}

        monkeypatch.setattr("acd.evaluation.EvaluationSet.generate_responses", generate_responses)

    replace_responses("vcd")
    with pytest.warns(UserWarning, match=r"vcd has no \w+ score \(mostly empty\)"):
        findings = study(**settings, arms="vcd")
    assert [arm.name for arm in findings.arms] == ["Base"]
    assert "vcd:0" in findings.missing

    replace_responses("base")
    with pytest.raises(InputError, match=r"base has no \w+ score \(mostly empty\)"):
        study(**settings | {"out": settings["out"].with_name("other")}, arms="base")
