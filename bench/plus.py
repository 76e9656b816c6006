"""Measure acd-plus against its base model and the recall-matched control, and in settings that it was not tuned for.

Usage: python bench/plus.py DATA OUTPUT_DIRECTORY [--settings main 500m] [--seeds 0 1 2] [--vocabulary FILE]

Finished runs and evaluations are reused, so a repeated call resumes, and separate jobs can take separate seeds.
"""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from acd import ACDConfig, ACDTrainer
from acd.benchmark.base import Responses
from acd.benchmark.recall_control import RecallCurve
from acd.comparison import compute_estimates, format_measure
from acd.config.evaluation import EvalConfig
from acd.config.experiments import DEFAULT_MODEL_ID
from acd.evaluation import Evaluation, open_model
from acd.utils.tables import render_markdown

UNSEEN_PROMPT = "What do you see in this picture? Give a thorough description."
TITLES = {
    "chair.chair_i": "CHAIRi ↓",
    "chair.chair_distinct": "Distinct objects ↓",
    "chair.chair_s": "CHAIRs ↓",
    "chair.recall": "Recall ↑",
    "chair.words": "Words",
    "chair.repetition": "Repeated 4-grams ↓",
    "chair.cut": "Truncated ↓",
    "pope.f1": "POPE F1 ↑",
    "pope.accuracy": "POPE accuracy ↑",
    "pope.yes_share": "POPE, share of yes",
}


class Setting(NamedTuple):
    """A model, the number of records whose images it trains on, and the `EvalConfig` fields of each benchmark."""

    model: str
    record_count: int
    benchmarks: Mapping[str, Mapping[str, Any]]


SETTINGS = {
    "main": Setting(DEFAULT_MODEL_ID, 160, {"chair": {}, "pope": {"limit": 100}}),
    "prompt": Setting(DEFAULT_MODEL_ID, 160, {"chair": {"limit": 100, "prompt": UNSEEN_PROMPT}}),
    "tiles": Setting(DEFAULT_MODEL_ID, 160, {"chair": {"limit": 16, "image_splitting": True}}),
    "500m": Setting("HuggingFaceTB/SmolVLM-500M-Instruct", 64, {"chair": {"limit": 40}}),
}


def train_adapter(setting: Setting, seed: int, data: Path, output_directory: Path) -> Path:
    run_directory = output_directory / f"{Path(setting.model).name}-seed-{seed}"
    config = ACDConfig(out=run_directory, method="acd-plus", limit=setting.record_count, seed=seed)
    return ACDTrainer(setting.model, config, data / "coco/instruct.json", images=data / "coco/train").train()


def create_evaluations(setting: Setting, data: Path, vocabulary: Path | None) -> dict[str, Evaluation]:
    shared_fields: dict[str, Any] = {"images": data / "coco/val2014", "batch_size": 64}
    fields: dict[str, dict[str, Any]] = {
        "chair": {"data": str(data / "coco/chair_truth.json"), "vocabulary": vocabulary},
        "pope": {"data": str(data / "pope_wide")},
    }
    return {
        name: Evaluation(name, EvalConfig(**shared_fields, **fields[name], **values))
        for name, values in setting.benchmarks.items()
    }


def generate_responses(
    model: str | Path, evaluations: Mapping[str, Evaluation], output_directory: Path
) -> dict[str, Responses]:
    responses = {}
    for name, evaluation in evaluations.items():
        evaluation.run(open_model(model, None, None, evaluation.config), output_directory / name)
        responses[name] = evaluation.load_responses(output_directory / name)
    return responses


def build_table(
    evaluations: Mapping[str, Evaluation], base: Mapping[str, Responses], runs: Sequence[Mapping[str, Responses]]
) -> pd.DataFrame:
    """Return the scores of `base` and of the seeds' `runs`, and their paired differences."""
    base_counts, *counts = (
        {name: evaluation.benchmark.aggregate_counts(responses[name]) for name, evaluation in evaluations.items()}
        for responses in (base, *runs)
    )
    curve = RecallCurve.from_responses(evaluations["chair"].benchmark, base["chair"])
    assert curve
    columns = {
        "Base": compute_estimates([base_counts]),
        "acd-plus": compute_estimates(counts),
        "Minus base": compute_estimates(counts, [base_counts]),
        "Minus control": curve.compute_differences([responses["chair"] for responses in runs]),
    }
    measures = [measure for measure in TITLES if measure in columns["Base"]]
    cells = {
        title: [
            format_measure(estimates, name, title.startswith("Minus"), {"chair": "", "pope": ""}) for name in measures
        ]
        for title, estimates in columns.items()
    }
    return pd.DataFrame(cells, index=[TITLES[measure] for measure in measures])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--seeds", nargs="+", type=int, help="defaults to 0, 1 and 2 for main, and otherwise 0")
    parser.add_argument("--vocabulary", type=Path)
    arguments = parser.parse_args()

    for name in arguments.settings:
        setting = SETTINGS[name]
        evaluations = create_evaluations(setting, arguments.data, arguments.vocabulary)
        runs = []
        for seed in arguments.seeds or range(3 if name == "main" else 1):
            run_directory = train_adapter(setting, seed, arguments.data, arguments.out)
            runs.append(generate_responses(run_directory, evaluations, arguments.out / name / f"seed-{seed}"))
        base = generate_responses(setting.model, evaluations, arguments.out / name / "base")
        print(f"{name}, seeds: {len(runs)}\n\n{render_markdown(build_table(evaluations, base, runs))}\n", flush=True)


if __name__ == "__main__":
    main()
