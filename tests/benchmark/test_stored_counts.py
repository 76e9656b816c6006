"""Metrics computed from stored per-image counts."""

from pathlib import Path

import pandas as pd
import pytest

from acd.benchmark.bootstrap import ImageCounts
from acd.datasets.responses import Response, Verdict
from acd.scoring import load_benchmark
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from helpers import OPTION_BY_BENCHMARK

STUDY_DIRECTORY = Path(__file__).parents[2] / "data/study"


@pytest.fixture
def load_demo_benchmark(benchmark_settings):
    return lambda name: load_benchmark(
        name, benchmark_settings[OPTION_BY_BENCHMARK[name]], benchmark_settings["vocabulary"]
    )


def read_study_counts(benchmark_name):
    """Return the base model's stored counts on one benchmark, with a row per image."""
    table = pd.read_csv(STUDY_DIRECTORY / "counts/c8016775/base.csv", index_col=0)
    table.index = table.index.astype(str)
    table = table.filter(regex=rf"^{benchmark_name}\.").dropna()
    return table.rename(columns=lambda column: column.partition(".")[2])


def tabulate_counts(benchmark, responses):
    return pd.DataFrame(benchmark.aggregate_counts(responses).counts).T.fillna(0)


def compute_estimates(benchmark, table):
    return ImageCounts(table.to_dict("index"), benchmark.compute_metrics).compute_estimates()


def make_constant_responses(benchmark, text):
    return dict.fromkeys(benchmark.items, Response(text, False, (Verdict("judge", "0 Rating: 0"),)))


@pytest.mark.parametrize("name", ["pope", "chair", "reliance"])
def test_study_counts_reproduce_stored_results(load_demo_benchmark, name):
    measures = read_json(STUDY_DIRECTORY / "results.json")["arms"][0]["measures"]
    expected = {measure: estimate for measure, estimate in measures.items() if measure.startswith(f"{name}.")}
    estimates = compute_estimates(load_demo_benchmark(name), read_study_counts(name))
    assert {f"{name}.{metric}": list(estimate) for metric, estimate in estimates.items()} == expected


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("chair", "flawed"),
        ("chair", "invented"),
        ("reliance", "hallucination"),
        ("pope", "asked"),
        ("pope", "unreadable"),
        ("pope", "popular asked"),
        ("pope", "random official fp"),
        ("pope", "adversarial strict tn"),
    ],
)
def test_missing_or_renamed_column_raises(load_demo_benchmark, name, column):
    benchmark = load_demo_benchmark(name)
    table = read_study_counts(name)
    for invalid_table in (table.drop(columns=column), table.rename(columns={column: "renamed"})):
        with pytest.raises(InputError, match=f"no '{column}' column"):
            compute_estimates(benchmark, invalid_table)


@pytest.mark.parametrize("name", ["gqa", "vqav2", "mmbench", "mmhal", "mmvet"])
def test_missing_category_column_raises(load_demo_benchmark, name):
    benchmark = load_demo_benchmark(name)
    table = tabulate_counts(benchmark, make_constant_responses(benchmark, ""))
    for column in table.columns:
        with pytest.raises(InputError, match=f"no '{column}' column"):
            compute_estimates(benchmark, table.drop(columns=column))
    primary_columns = [f"sum of {benchmark.primary_metric}", f"count of {benchmark.primary_metric}"]
    with pytest.raises(InputError, match=f"no '{primary_columns[0]}' column"):
        compute_estimates(benchmark, table.drop(columns=primary_columns))


@pytest.mark.parametrize("name", OPTION_BY_BENCHMARK)
def test_all_zero_counts_are_stored_and_scored(load_demo_benchmark, name):
    benchmark = load_demo_benchmark(name)
    table = tabulate_counts(benchmark, make_constant_responses(benchmark, "No"))
    assert (table == 0).all().any()
    assert compute_estimates(benchmark, table)[benchmark.primary_metric] == (0, 0, 0)


def test_pope_emits_all_counts_and_accepts_older_files_without_zero_columns(load_demo_benchmark):
    pope = load_demo_benchmark("pope")
    responses = {key: Response("Yes") for key in pope.items if key.startswith("random")}
    table = tabulate_counts(pope, responses)
    lenient_columns = table.filter(like=" lenient ").columns
    assert len(lenient_columns) == 12
    assert set(table.columns) == {*read_study_counts("pope").columns, *lenient_columns}

    nonzero_columns = ["asked", "random asked", "random official tp", "random official fp"]
    nonzero_columns += ["random strict tp", "random strict fp"]
    older_table = table[[*nonzero_columns, "unreadable"]]
    expected = compute_estimates(pope, table)
    assert expected.pop("official_f1") == expected["f1"]
    assert compute_estimates(pope, older_table) == expected
    assert compute_estimates(pope, table)["f1"].value == pytest.approx(200 / 3)
