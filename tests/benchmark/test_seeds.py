"""The level and the power of the intervals over training seeds."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from acd.benchmark.bootstrap import ImageCounts
from acd.benchmark.seeds import compute_seed_estimates
from acd.comparison import compute_estimates
from acd.config.experiments import AblationConfig
from acd.experiments.presets import build_evaluations
from acd.experiments.trials import read_counts
from acd.findings import Findings

COUNTS_DIRECTORY = Path(__file__).parents[2] / "data/study/counts/c8016775"
IMAGE_COUNT = 60
EXPERIMENT_COUNT = 1000


def compute_means(totals):
    return {name: total / totals["images"] for name, total in totals.items() if name != "images"}


def simulate_runs(rng, seed_count, seed_deviation, effect=0):
    """Return one method's counts for each seed. Each count name is an independent experiment."""
    image_effects = rng.normal(size=(IMAGE_COUNT, EXPERIMENT_COUNT))
    runs = []
    for _ in range(seed_count):
        seed_effects = rng.normal(scale=seed_deviation, size=EXPERIMENT_COUNT)
        table = effect + image_effects + seed_effects + rng.normal(scale=0.3, size=image_effects.shape)
        counts = pd.DataFrame(table).rename(index=str, columns=str).assign(images=1).to_dict("index")
        runs.append(ImageCounts(counts, compute_means))
    return runs


def compute_rejection_rate(runs, reference_runs):
    return np.mean([estimate.excludes_zero for estimate in compute_seed_estimates(runs, reference_runs).values()])


@pytest.mark.parametrize(("seed_count", "seed_deviation"), [(2, 0.5), (3, 0), (3, 0.5), (3, 3)])
def test_null_pairs_hold_false_positive_rate(seed_count, seed_deviation):
    rng = np.random.default_rng(0)
    runs, reference_runs = (simulate_runs(rng, seed_count, seed_deviation) for _ in range(2))
    assert compute_rejection_rate(runs, reference_runs) < 0.065  # 5% plus two standard errors
    if seed_deviation:
        assert compute_rejection_rate(runs[:1], reference_runs[:1]) > 0.5


def test_three_seeds_detect_large_effect():
    rng = np.random.default_rng(0)
    assert compute_rejection_rate(simulate_runs(rng, 3, 0.2, effect=1.5), simulate_runs(rng, 3, 0.2)) > 0.9


def test_stored_null_pairs_hold_false_positive_rate(demo_settings):
    """Two seeds are compared with the third. Its own seed variance is ignored, which can only add false positives."""
    evaluations = build_evaluations(AblationConfig(**demo_settings))
    benchmarks = {name: evaluation.benchmark for name, evaluation in evaluations.items()}
    measures = Findings.load().titles

    def list_rejections(runs, reference):
        differences = compute_estimates(runs, [reference])
        return [differences[measure].excludes_zero for measure in measures]

    checkpoint_rejections = []
    method_rejections = []
    for path in COUNTS_DIRECTORY.glob("*seed-2*.csv"):
        paths = [path.with_name(path.name.replace("seed-2", f"seed-{seed}")) for seed in range(3)]
        runs = [read_counts(seed_path, benchmarks) for seed_path in paths]
        for first, second in combinations(range(3), 2):
            checkpoint_rejections += list_rejections([runs[first]], runs[second])
            method_rejections += list_rejections([runs[first], runs[second]], runs[3 - first - second])
    assert len(method_rejections) == 72
    assert sum(checkpoint_rejections) == 20
    assert sum(method_rejections) == 5
