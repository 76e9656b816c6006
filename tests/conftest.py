import gc
import json
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest
import torch

from acd import ACDConfig, ACDTrainer, score
from acd.experiments.demo import create_demo_preset
from acd.tiny import create_tiny_records, tiny_model
from acd.utils.writing import write_json


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", r"ignore:.*\.py is not the official file")  # the judge's stand-ins


def pytest_runtest_setup():
    """Every training run collects garbage, which takes 0.3 s unless the imported libraries' objects are frozen."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    """Every test starts with empty caches, and without the developer's keys."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL", "ACD_ENDPOINT_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ACD_CACHE_GB", "1")
    monkeypatch.setenv("ACD_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def force_float32(request, monkeypatch):
    """On a GPU too, auto means float32, so that results can be compared with the reference implementation's."""
    if "cuda" not in request.keywords:
        monkeypatch.setattr("acd.models.spec.has_native_bfloat16", lambda device: False)
    elif not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """Returns the directory of the tiny model of a given kind."""
    return cache(lambda kind: tiny_model(tmp_path_factory.mktemp(kind), kind=kind))


@pytest.fixture(scope="session")
def shared_directory():
    """Reference data, which is not part of the project."""
    directory = Path(__file__).parents[2] / "shared"
    if not (directory / "golden").is_dir():
        pytest.skip("no reference data next to the checkout")
    return directory


@pytest.fixture(scope="session")
def model_directory(get_tiny_model):
    return get_tiny_model("idefics3")


@pytest.fixture
def demo_settings(tmp_path):
    return create_demo_preset(tmp_path / "scenes")


@pytest.fixture
def benchmark_settings(tmp_path):
    """Settings with a few scenes in the layout of every benchmark."""
    return create_demo_preset(tmp_path / "benchmarks", train_count=2, test_count=3, include_table1=True)


@pytest.fixture
def start_server():
    """Starts a request handler on loopback, and returns its address."""
    servers = []

    def start(handler):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), handler))
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return f"http://127.0.0.1:{server.server_port}"

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def chat_server(start_server):
    """A chat server. Set `answer` to a function from a request to a text, or to an HTTP status."""
    chat = SimpleNamespace(requests=[], keys=[], answer=lambda request: "0.5 Rating: 4")

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            chat.requests.append(request)
            chat.keys.append(self.headers["Authorization"])
            answer = chat.answer(request)
            choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": answer}}
            body = {"model": request["model"] + "-dated", "choices": [choice]}
            if isinstance(answer, int):
                body = {"error": {"message": f"Incorrect key {self.headers['Authorization']}"}}
            self.send_response(answer if isinstance(answer, int) else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("retry-after-ms", "1")
            self.end_headers()
            self.wfile.write(answer if isinstance(answer, bytes) else json.dumps(body).encode())

        def log_message(self, *arguments):
            pass

    chat.url = start_server(Handler) + "/v1"
    return chat


@pytest.fixture
def judge_server(chat_server, cache_directory, monkeypatch):
    """The chat server as the judge, with stand-ins for the official prompts."""
    (cache_directory / "assets").mkdir(parents=True, exist_ok=True)
    (cache_directory / "assets/eval_gpt_mmhal.py").write_text('template = "Rate: {} / {} / {} / {}"')
    (cache_directory / "assets/mm-vet_evaluator.py").write_text('prompt = "Compare:\\n"')
    monkeypatch.setenv("OPENAI_BASE_URL", chat_server.url)
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-secret")
    return chat_server


@pytest.fixture
def records():
    return create_tiny_records(4)


@pytest.fixture
def run_training(model_directory, records, tmp_path):
    """Trains into a directory called `name`, and returns the directory and its log."""

    def train(name="run", model=model_directory, records=records, **settings):
        run_directory = ACDTrainer(model, ACDConfig(out=tmp_path / name, **settings), records).train()
        return run_directory, [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]

    return train


@pytest.fixture
def llava_file(records, tmp_path):
    """The records in LLaVA's layout, with their images beside the file."""
    rows = []
    for index, record in enumerate(records):
        record.image.open().save(tmp_path / f"{index}.png")
        question, answer = record.turns
        turns = [{"from": "human", "value": f"<image>\n{question.text}"}, {"from": "gpt", "value": answer.text}]
        rows.append({"id": index, "image": f"{index}.png", "conversations": turns})
    (tmp_path / "train.json").write_text(json.dumps(rows))
    return tmp_path / "train.json"


@pytest.fixture
def site(start_server):
    """Serves `files`. It closes the connection after `cut` bytes, and honours ranges if `ranges`."""
    site = SimpleNamespace(files={}, starts=[], cut=None, ranges=True)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if site.ranges else 0
            site.starts.append(start)
            body = site.files[self.path][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: site.cut])

    site.url = start_server(Handler)
    return site


@pytest.fixture
def mmvet(tmp_path):
    """Scores twelve different responses."""
    question = {"question": "x?", "answer": "1<AND>5<OR>6", "capability": ["math"]}
    write_json(tmp_path / "mm-vet.json", {f"v1_{n}": {"imagename": f"{n}.png", **question} for n in range(12)})
    write_json(tmp_path / "mine.json", {f"v1_{n}": f"It is {{{n}}}" for n in range(12)})
    return lambda **options: score("mmvet", tmp_path / "mine.json", tmp_path, **options)
