"""The table of decoders, and the recall-matched control."""

from random import Random

import pytest

from acd import compare_decoders
from acd.benchmark.chair import Chair
from acd.benchmark.recall_control import RecallCurve
from acd.datasets.responses import Response
from acd.utils.json_files import read_json
from acd.utils.writing import write_json

from helpers import run_cli


def test_table_collects_rows_of_several_jobs_and_keeps_their_times(model_directory, demo_settings, tmp_path):
    settings = {name: demo_settings[name] for name in ("images", "vocabulary")}
    settings |= {"data": demo_settings["chair"], "limit": 3, "max_new_tokens": 5, "out": tmp_path / "out"}
    run_cli("decoders", model=model_directory, decoders="m3id:rate=0.5", **settings)
    first_timing = read_json(tmp_path / "out/results.json")["about"]["timing"]
    table = compare_decoders(model_directory, decoders="vcd:alpha=0,beta=0.5,pai", **settings)
    assert [arm.name for arm in table.arms] == ["greedy", "vcd:alpha=0.0,beta=0.5", "m3id:rate=0.5", "pai"]
    assert first_timing.items() <= table.about["timing"].items()
    assert set(table.arms[1].minus_base.values()) == {(0, 0, 0)}  # at alpha=0, VCD is greedy decoding
    assert "Seconds a response" in (tmp_path / "out/results.md").read_text()


@pytest.fixture
def chair_captions(tmp_path):
    """CHAIR, and the sentences of 60 captions whose false objects tend to come late."""
    names = [f"object{letter}" for letter in "abcdefghijklmnopqrtuvw"]
    (tmp_path / "words.txt").write_text("\n".join(names))
    rng = Random(0)
    objects = {str(index): rng.sample(names, 8) for index in range(60)}
    write_json(tmp_path / "objects.json", objects)
    sentences = {}
    for key, present in objects.items():
        absent = [name for name in names if name not in present]
        sentences[key] = [
            (f"There is an {absent[index]}.", False) if rng.random() < index / 12 else (f"There is an {name}.", True)
            for index, name in enumerate(present)
        ]
    return Chair(tmp_path / "objects.json", tmp_path / "words.txt"), sentences


def test_only_removing_false_objects_beats_recall_matched_control(chair_captions):
    chair, sentences = chair_captions

    def build_responses(select):
        return {key: Response(" ".join(text for text, _ in select(rows))) for key, rows in sentences.items()}

    base = build_responses(list)
    truncated = build_responses(lambda rows: rows[:4])
    curve = RecallCurve.from_responses(chair, base)
    assert chair.aggregate_counts(truncated).compute_paired_difference(chair.aggregate_counts(base))["chair_i"].high < 0
    assert abs(curve.compute_differences([truncated])["chair.chair_i"].value) < 1
    corrected = build_responses(lambda rows: [row for row in rows if row[1]])
    assert curve.compute_differences([corrected])["chair.chair_i"].high < -10
