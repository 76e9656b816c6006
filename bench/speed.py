"""Time acd against a reference implementation. The processes run one at a time, and start with empty caches."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cyclopts import App
from PIL import Image

from acd.config.experiments import DEFAULT_MODEL_ID
from acd.datasets.images import normalize_image_id
from acd.utils.io import read_rows
from acd.utils.json_files import read_json
from acd.utils.writing import write_json, write_rows, write_text

BASELINE_SCRIPT = Path(__file__).with_name("baseline.py")
TRL_SCRIPT = Path(__file__).with_name("trl_baseline.py")
NOTEBOOK_DIRECTORY = Path(__file__).resolve().parents[1] / "nbs"
CHECKER_MODEL_ID = "HuggingFaceTB/SmolVLM-500M-Instruct"
SWEEP_EPS_VALUES = ["1e-7", "1e-5", "1e-4", "1e-3", "1e-2"]
MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024

app = App(help=__doc__)
ResultRow = dict[str, object]


class Measurement(NamedTuple):
    seconds: float
    peak_gb: float


def build_row(label: str, acd_measurement: Measurement, peer_measurement: Measurement | None = None) -> ResultRow:
    row: ResultRow = {"work": label, "acd": acd_measurement._asdict()}
    if peer_measurement:
        row["peer"] = peer_measurement._asdict()
        row["ratio"] = peer_measurement.seconds / acd_measurement.seconds
    return row


def format_options(**options: object) -> list[str]:
    """Return `options` as command-line arguments."""
    arguments = []
    for name, value in options.items():
        arguments += [f"--{name.replace('_', '-')}", str(value)]
    return arguments


def format_call(function_name: str, settings: Mapping[str, object]) -> str:
    """Return a script that calls `acd`'s function with `settings` as strings."""
    arguments = {name: str(value) for name, value in settings.items()}
    return f"import acd; acd.{function_name}(**{arguments})"


@dataclass(frozen=True)
class Runner:
    """Runs and times commands in `working_directory`."""

    data_directory: Path
    peer_script: Path
    previous_checkout: Path | None
    peer_batch_sizes: Sequence[int]
    working_directory: Path
    scale: float

    def scale_count(self, count: int) -> int:
        return max(1, round(count * self.scale))

    def copy_images(self, source: str, count: int, name: str) -> Path:
        """Copy the first `count` images of the data's directory `source` to the new directory `name`, and return it."""
        directory = self.working_directory / name
        directory.mkdir()
        for path in sorted((self.data_directory / source).iterdir())[:count]:
            shutil.copy(path, directory)
        return directory

    def time_python(self, *arguments: object, cache_name: str = "unused", **variables: str) -> Measurement:
        """Run Python with `arguments` and the environment `variables`. Equal `cache_name`s share an `ACD_HOME`."""
        command = [sys.executable, *map(str, arguments)]
        environment = os.environ | {"ACD_HOME": str(self.working_directory / f"{cache_name}-home")} | variables
        log_path = self.working_directory / "log"
        start_time = time.perf_counter()
        with log_path.open("w") as log:
            process = subprocess.Popen(command, cwd=self.working_directory, env=environment, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{log_path.read_text()[-2000:]}")
        return Measurement(time.perf_counter() - start_time, usage.ru_maxrss * MAXRSS_UNIT_BYTES / 1e9)

    def time_peer(self, *arguments: object, **options: object) -> Measurement:
        return self.time_python(self.peer_script, *arguments, *format_options(**options))

    def time_acd(self, *arguments: object, cache_name: str, **options: object) -> Measurement:
        return self.time_python("-m", "acd", *arguments, *format_options(**options), cache_name=cache_name)

    def time_acd_training(self, name: str, eps_values: Sequence[str], record_count: int) -> Measurement:
        return self.time_acd(
            "train",
            cache_name=name,
            model=DEFAULT_MODEL_ID,
            data=self.data_directory / "coco/instruct.json",
            images=self.data_directory / "coco/train",
            limit=record_count,
            eps=",".join(eps_values),
            out=name,
        )


def compare_responses(runner: Runner, benchmark: str) -> ResultRow:
    """Count the peer's responses in `BENCHMARK.jsonl` that equal acd's in `BENCHMARK/answers.jsonl`."""
    acd_responses = {}
    for row in read_rows(runner.working_directory / benchmark / "answers.jsonl"):
        image_id = normalize_image_id(row.get_text("image", "image_id"))
        acd_responses[image_id, row.fields.get("question")] = row.get_text("answer", "caption")
    matches = []
    for row in read_rows(runner.working_directory / f"{benchmark}.jsonl"):
        image_id = normalize_image_id(row.get_text("image"))
        question = row.get_text("prompt").split("\n")[0] if benchmark == "pope" else None
        matches.append(row.get_text("text") == acd_responses[image_id, question])
    return {"matching responses": f"{sum(matches)} of {len(matches)}"}


def measure_training(runner: Runner, name: str, eps_values: Sequence[str], has_trl: bool) -> Iterator[ResultRow]:
    record_count = runner.scale_count(32)
    paths = [runner.data_directory / "coco/instruct.json", runner.data_directory / "coco/train"]
    acd_measurement = runner.time_acd_training(name, eps_values, record_count)
    for script in (runner.peer_script, TRL_SCRIPT) if has_trl else (runner.peer_script,):
        peer_measurement = runner.time_python(
            script, "train", *paths, "--n", record_count, "--batch", 4, "--eps", *eps_values
        )
        label = f"{name}: {record_count} records, {len(eps_values)} ε, peer {script.name}"
        yield build_row(label, acd_measurement, peer_measurement)


def measure_pope(runner: Runner) -> Iterator[ResultRow]:
    image_count = runner.scale_count(24)
    image_directory = runner.data_directory / "coco/val2014"
    pope_directory = runner.data_directory / "pope"
    question_paths = [pope_directory / f"coco_pope_{split}.json" for split in ("random", "popular", "adversarial")]
    peer_measurement = min(
        runner.time_peer("pope", *question_paths, image_directory, n=image_count, batch=batch_size, out="pope.jsonl")
        for batch_size in runner.peer_batch_sizes
    )

    options = format_options(data=pope_directory, images=image_directory, limit=image_count, precision="float32")
    acd_measurement = runner.time_acd("eval", "pope", *options, cache_name="pope", model=DEFAULT_MODEL_ID, out="pope")
    yield build_row(f"pope: {image_count} images", acd_measurement, peer_measurement) | compare_responses(
        runner, "pope"
    )

    # A second checkpoint of the same base model reuses the cached image features.
    runner.time_acd_training("checkpoint", ["1e-5"], record_count=1)
    acd_measurement = runner.time_acd("eval", "pope", *options, cache_name="pope", model="checkpoint", out="second")
    yield build_row("pope: a second checkpoint", acd_measurement, peer_measurement)


def write_vocabulary(runner: Runner) -> Path:
    """Write the names of the labelled objects, so that CHAIR needs no download, and return the path."""
    objects_by_image = read_json(runner.data_directory / "coco/chair_truth.json")
    path = runner.working_directory / "vocabulary.txt"
    write_text(path, "\n".join(sorted(set().union(*objects_by_image.values()))))
    return path


def measure_chair(runner: Runner) -> Iterator[ResultRow]:
    image_count = runner.scale_count(64)
    objects_by_image = read_json(runner.data_directory / "coco/chair_truth.json")
    image_directory = runner.copy_images("coco/val2014", image_count, "chair_images")
    image_ids = [normalize_image_id(path.name) for path in sorted(image_directory.iterdir())]
    write_json(runner.working_directory / "objects.json", {key: objects_by_image[key] for key in image_ids})

    acd_measurement = runner.time_acd(
        "eval",
        "chair",
        cache_name="chair",
        model=DEFAULT_MODEL_ID,
        data="objects.json",
        images=image_directory,
        vocabulary=write_vocabulary(runner),
        max_new_tokens=512,
        precision="float32",
        out="chair",
    )
    for batch_size in runner.peer_batch_sizes:
        peer_measurement = runner.time_peer(
            "caption", image_directory, n=image_count, batch=batch_size, tokens=512, out="chair.jsonl"
        )
        label = f"chair: {image_count} captions, peer at batch size {batch_size}"
        yield build_row(label, acd_measurement, peer_measurement) | compare_responses(runner, "chair")


def measure_table1(runner: Runner) -> Iterator[ResultRow]:
    """Time Table 1's benchmarks in one job, and one by one with the acd in `runner.previous_checkout`."""
    data = runner.data_directory
    paths = {
        "pope": data / "pope_wide",
        "chair": data / "coco/chair_truth.json",
        "mmhal": data / "mmhal/response_template.json",
        "mmbench": data / "mmbench/mmbench_samples_en.tsv",
        "mmvet": data / "mmvet/mm-vet.json",
    }
    limit, images = runner.scale_count(16), data / "coco/val2014"
    vocabulary = write_vocabulary(runner)
    settings = {**paths, "eval_images": images, "eval_limit": limit, "vocabulary": vocabulary, "judge": "none"}
    script = format_call("table1", {**settings, "models": DEFAULT_MODEL_ID, "out": "table1"})
    acd_measurement = runner.time_python("-c", script, cache_name="table1")
    peer_measurement = Measurement(0, 0) if runner.previous_checkout else None
    for name, path in paths.items():
        if peer_measurement:
            options = format_options(model=DEFAULT_MODEL_ID, data=path, limit=limit, judge="none", out=f"old-{name}")
            options += format_options(images=images, vocabulary=vocabulary) if name in ("pope", "chair") else []
            seconds, peak_gb = runner.time_python(
                "-m", "acd", "eval", name, *options, cache_name="previous", PYTHONPATH=str(runner.previous_checkout)
            )
            peer_measurement = Measurement(peer_measurement.seconds + seconds, max(peer_measurement.peak_gb, peak_gb))
    yield build_row(f"table1: {limit} images of each of {len(paths)} benchmarks", acd_measurement, peer_measurement)


PREPARATION_SCRIPT = """
import itertools, pathlib, sys
from acd import LazyImage
from acd.methods.drafts import DraftCache
from acd.models.vlm import VLM

model, directory, count, batch_size = sys.argv[1:]
images = map(LazyImage.from_source, sorted(pathlib.Path(directory).iterdir())[: int(count)])
vlm = VLM(model, merge_on_load=True)
for batch in itertools.batched(images, int(batch_size)):
    DraftCache(vlm.spec).compute_drafts(vlm, batch)
"""


def measure_preparation(runner: Runner) -> Iterator[ResultRow]:
    """Time acd-plus's drafts for all images together, and for one image at a time."""
    count = runner.scale_count(32)
    command = ["-c", PREPARATION_SCRIPT, DEFAULT_MODEL_ID, runner.data_directory / "coco/train", count]
    batched, single = (runner.time_python(*command, size, cache_name=f"plus-{size}") for size in (count, 1))
    yield build_row(f"acd-plus's preparation: {count} images", batched, single)


def measure_interfaces(runner: Runner) -> Iterator[ResultRow]:
    """Time a small job of each experiment through Python, its notebook, and its command if it has one."""
    sizes = {"limit": runner.scale_count(2), "eval_limit": runner.scale_count(2), "max_new_tokens": 16}
    image_directory = runner.copy_images("coco/train", runner.scale_count(2) + 1, "tuning_images")
    experiments: dict[str, Mapping[str, object]] = {
        "ablate": sizes,
        "table1": {**sizes, "judge": "none"},
        "figure3": {**sizes, "eps": "1e-5,1e-3"},
        "tune": {"images": image_directory, "checker": CHECKER_MODEL_ID, "max_new_tokens": 16},
    }
    for name, settings in experiments.items():
        notebook = NOTEBOOK_DIRECTORY / f"{'ablate_eps' if name == 'ablate' else name}.ipynb"
        parameters = [part for key, value in {**settings, "out": f"{name}-nb"}.items() for part in ("-p", key, value)]
        commands: dict[str, Sequence[object]] = {
            "Python": ["-c", format_call(name, {**settings, "out": f"{name}-py"})],
            "notebook": ["-m", "papermill", notebook, "out.ipynb", *parameters],
        }
        if name in ("ablate", "tune"):
            commands["command line"] = ["-m", "acd", name, *format_options(**settings, out=f"{name}-cli")]
        for interface, command in commands.items():
            yield build_row(f"{name}: {interface}", runner.time_python(*command, cache_name=f"{name}-{interface}"))


def measure_demo(runner: Runner) -> Iterator[ResultRow]:
    yield build_row("acd ablate: the demo preset", runner.time_acd("ablate", cache_name="demo"))


def measure_commands(runner: Runner) -> Iterator[ResultRow]:
    yield build_row("acd --help", runner.time_acd("--help", cache_name="help"))
    rows = [
        {
            "question_id": index,
            "image": f"{index // 6}.jpg",
            "question": "Is it?",
            "answer": "Yes.",
            "label": "no" if index % 2 else "yes",
        }
        for index in range(9000)
    ]
    write_rows(runner.working_directory / "questions.jsonl", rows)
    measurement = runner.time_acd("score", "pope", "questions.jsonl", cache_name="score", data="questions.jsonl")
    yield build_row("acd score: 9,000 answers", measurement)


def write_records(path: Path, conversations: Sequence[object], record_count: int) -> None:
    """Stream a JSON array of `record_count` records that cycle through `conversations`."""
    with path.open("w") as file:
        for index, turns in zip(range(record_count), cycle(conversations)):
            record = {"id": index, "image": f"{index // 2000}/{index % 1000}.jpg", "conversations": turns}
            file.write(("," if index else "[") + json.dumps(record))
        file.write("]")


def measure_startup(runner: Runner) -> Iterator[ResultRow]:
    """Time everything that precedes loading the weights, with one image path for every two records."""
    image_directory = runner.working_directory / "startup_images"
    image_directory.mkdir()
    for index in range(1000):
        Image.new("RGB", (32, 32), index).save(image_directory / f"{index}.jpg")
    for index in range(runner.scale_count(1_500_000) // 2000 + 1):
        (runner.working_directory / str(index)).symlink_to(image_directory)

    instruct_records = read_json(runner.data_directory / "llava_instruct/text_896.json")
    long_conversations = [record["conversations"] for record in instruct_records]
    short_conversations = [[{"from": "human", "value": "What color is the bus?"}, {"from": "gpt", "value": "Red"}]]
    script = f"import acd; acd.ACDTrainer({DEFAULT_MODEL_ID!r}, acd.ACDConfig(out='unused'), 'records.json', '.')"
    for name, conversations, record_counts in [
        ("long", long_conversations, (15_000, 150_000)),
        ("short", short_conversations, (150_000, 1_500_000)),
    ]:
        for record_count in map(runner.scale_count, record_counts):
            write_records(runner.working_directory / "records.json", conversations, record_count)
            yield build_row(f"start-up: {record_count} {name} records", runner.time_python("-c", script))


WORKLOADS: dict[str, Callable[[Runner], Iterator[ResultRow]]] = {
    "train": partial(measure_training, name="train", eps_values=["1e-5"], has_trl=True),
    "sweep": partial(measure_training, name="sweep", eps_values=SWEEP_EPS_VALUES, has_trl=False),
    "pope": measure_pope,
    "chair": measure_chair,
    "table1": measure_table1,
    "plus": measure_preparation,
    "interfaces": measure_interfaces,
    "demo": measure_demo,
    "commands": measure_commands,
    "startup": measure_startup,
}


@app.default
def main(
    data: Path,
    *,
    peer: Path = BASELINE_SCRIPT,
    peer_batch_sizes: str = "8,32,64",
    previous: Path | None = None,
    only: str = ",".join(WORKLOADS),
    scale: float = 1,
) -> None:
    """Print one line of JSON for each measurement.

    Args:
        data: A directory with coco/{instruct.json,train,val2014,chair_truth.json}, pope, pope_wide, mmhal,
            mmbench, mmvet and llava_instruct/text_896.json.
        peer: The script to compare with. It must accept the arguments of baseline.py.
        peer_batch_sizes: The batch sizes at which the peer generates, separated by commas.
        previous: A checkout of an earlier acd, which is the peer of the table1 workload.
        only: The workloads to run, separated by commas.
        scale: A factor on the numbers of records and images.
    """
    with TemporaryDirectory() as working_directory:
        batch_sizes = [int(size) for size in peer_batch_sizes.split(",")]
        runner = Runner(
            data.resolve(), peer.resolve(), previous and previous.resolve(), batch_sizes, Path(working_directory), scale
        )
        for name in only.split(","):
            for row in WORKLOADS[name](runner):
                print(json.dumps(row, ensure_ascii=False), flush=True)


if __name__ == "__main__":
    app()
