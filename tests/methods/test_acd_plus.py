"""acd-plus against a direct implementation of its formula on unmodified transformers models."""

import math
from dataclasses import replace
from itertools import batched, count

import pytest
import torch
from safetensors.torch import load_file

from acd import ACDConfig, ACDTrainer, LazyImage, Record, Turn
from acd.cli import main
from acd.datasets.responses import Response
from acd.methods.acd_plus import DISTILLATION_CONFIG, ACDPlus, build_teacher_targets
from acd.methods.drafts import DRAFT_CONFIG, DraftCache, get_object_log_odds
from acd.methods.retention import RETENTION_CONFIG, build_conversation, generate_general_answers
from acd.models.vlm import VLM
from acd.utils.errors import InputError
from acd.utils.json_files import read_json

from reference import ReferenceModel, compute_relative_error, vary_image_sizes

# A random model generates no English, so it gets fixed drafts.
OVERVIEW = "There is a dog and a cat. The dog is on a skateboard. It is sunny. There is a"
DETAIL = "The cat is near a teddy bear. It is on a"
DRAFT_TEXTS = {DRAFT_CONFIG.overview_prompt: OVERVIEW, DRAFT_CONFIG.detail_prompt: DETAIL}
ADAPTER_FILE = "adapter_model.safetensors"


@pytest.fixture
def fixed_drafts(monkeypatch):
    def generate_fixed_drafts(vlm, requests, *args, **kwargs):
        return [Response(DRAFT_TEXTS[prompt], is_truncated=True) for _, prompt in requests]

    monkeypatch.setattr("acd.methods.drafts.generate", generate_fixed_drafts)


@pytest.fixture
def conversations(monkeypatch):
    """Give every image a conversation, whose general answer is fixed."""
    monkeypatch.setattr("acd.methods.retention.RETENTION_CONFIG", RETENTION_CONFIG._replace(image_fraction=1))
    monkeypatch.setattr(
        "acd.methods.retention.generate", lambda vlm, requests, *_, **__: [Response("Red.")] * len(requests)
    )


@pytest.fixture
def all_candidates(monkeypatch):
    """Make every sampled token a candidate, though a random model finds it improbable."""
    config = DRAFT_CONFIG._replace(candidate_count=250, beta=1e-9)
    monkeypatch.setattr("acd.methods.drafts.DRAFT_CONFIG", config)
    monkeypatch.setattr("acd.methods.acd_plus.DRAFT_CONFIG", config)


def set_distillation_config(monkeypatch, **values):
    monkeypatch.setattr("acd.methods.acd_plus.DISTILLATION_CONFIG", DISTILLATION_CONFIG._replace(**values))


def compute_drafts(vlm, image):
    cache = DraftCache(vlm.spec)
    cache.compute_drafts(vlm, [image])
    return cache.load_drafts(image)


def compute_reference_log_odds(reference, image, name):
    """Return the log-odds of yes against no for the question whether `image` shows `name`."""
    question = ("user", f"Is there a {name} in the image? Answer yes or no.")
    records = [Record([question, ("assistant", answer)], image) for answer in ("Yes", "yes", "No", "no")]
    logits, _, answer_ids = zip(*map(reference.forward, records), strict=True)
    has_common_first_token = len({int(ids[0]) for ids in answer_ids}) == 1  # a bare space, with some tokenizers
    position = 1 if has_common_first_token else 0
    probabilities = logits[0][position].softmax(0)
    yes_ids = list({int(ids[position]) for ids in answer_ids[:2]})
    no_ids = list({int(ids[position]) for ids in answer_ids[2:]})
    return math.log(probabilities[yes_ids].sum() / probabilities[no_ids].sum())


def read_adapter_bytes(run_directory):
    return (run_directory / ADAPTER_FILE).read_bytes()


@pytest.mark.usefixtures("fixed_drafts")
@pytest.mark.parametrize("model_type", ["qwen2_vl", "llava", "instructblip", "gemma3"])
@torch.no_grad()
def test_draft_scores_match_reference(get_tiny_model, records, model_type):
    model_directory, image = get_tiny_model(model_type), records[0].image
    vlm, reference = VLM(model_directory), ReferenceModel(model_directory)

    for draft, (prompt, text) in zip(compute_drafts(vlm, image), DRAFT_TEXTS.items(), strict=True):
        record = Record([("user", prompt), ("assistant", text)], image)
        image_logits, _, labels = reference.forward(record)
        text_logits, _, _ = reference.forward(replace(record, image=None))
        assert draft.token_ids.tolist() == labels.tolist()
        torch.testing.assert_close(draft.text_log_probs, text_logits.log_softmax(1).gather(1, draft.candidate_ids))

        log_probs = image_logits.log_softmax(1)
        log_probs[:, list({vlm.chat_encoder.end_token_id, reference.tokenizer.eos_token_id})] = -math.inf
        log_probs[log_probs.exp() < log_probs.exp().amax(1, keepdim=True) / 10] = -math.inf
        torch.testing.assert_close(draft.log_probs, log_probs.topk(DRAFT_CONFIG.candidate_count).values)


@pytest.mark.usefixtures("fixed_drafts", "all_candidates")
@torch.no_grad()
def test_sampled_objects_get_their_log_odds(model_directory, records):
    image, reference = records[0].image, ReferenceModel(model_directory)
    overview, detail = compute_drafts(VLM(model_directory), image)

    for draft, names, is_new in (
        (overview, ["dog", "cat", "dog", "skateboard"], [True, True, False, True]),
        (detail, ["cat", "teddy bear"], [True, True]),
    ):
        is_sampled_object = (draft.candidate_ids == draft.token_ids[:, None]) & draft.log_odds.isfinite()
        expected = [compute_reference_log_odds(reference, image, name) for name in names]
        assert draft.log_odds[is_sampled_object].tolist() == pytest.approx(expected, abs=1e-4)
        assert draft.is_new[is_sampled_object].tolist() == is_new
        expected_by_name = dict(zip(names, expected, strict=True))
        assert get_object_log_odds(reference.tokenizer, draft) == pytest.approx(expected_by_name, abs=1e-4)


def format_targets(vlm, image):
    """Return the caption for `image` with each target that differs from the next token in brackets, and its probs."""
    decode = vlm.chat_encoder.tokenizer.decode
    caption, candidate_ids, probs = build_teacher_targets(vlm.chat_encoder, image, compute_drafts(vlm, image))
    *labels, last_label = caption.ids[caption.is_label].tolist()
    assert last_label == vlm.chat_encoder.end_token_id
    text = ""
    for label, candidates in zip(labels, candidate_ids.tolist(), strict=False):
        if len(set(candidates)) == 1 and candidates[0] != label:
            text += "[END]" if candidates[0] == last_label else f"[{decode(candidates[0])}]"
        text += decode(label)
    return text.strip(), probs


@pytest.mark.usefixtures("fixed_drafts")
@pytest.mark.parametrize(
    ("confirmed_name", "expected"),
    [
        ("dog", "There is a dog and a cat.[\n] The dog is on a skateboard.[\n] It is sunny."),
        ("skateboard", "There is a dog and a cat. The dog is on a skateboard.[\n] It is sunny."),
    ],
)
def test_overview_ends_after_last_new_confirmed_object(model_directory, records, monkeypatch, confirmed_name, expected):
    def confirm_one_object(vlm, requests):
        return torch.tensor([5.0 if f" {confirmed_name} " in question else -5.0 for _, question in requests])

    monkeypatch.setattr("acd.methods.drafts.compute_yes_log_odds", confirm_one_object)
    monkeypatch.setitem(DRAFT_TEXTS, DRAFT_CONFIG.detail_prompt, "It is a cat. It is red.\n\nIt is big. It")
    set_distillation_config(monkeypatch, min_overview_tokens=1, min_detail_tokens=1, loop_fraction=0)

    text, _ = format_targets(VLM(model_directory), records[0].image)

    assert text == f"{expected}\n\nIt is a cat.[END] It is red."


@pytest.mark.usefixtures("fixed_drafts")
def test_loop_has_loss_only_at_its_exits(model_directory, records, monkeypatch):
    monkeypatch.setitem(DRAFT_TEXTS, DRAFT_CONFIG.overview_prompt, "There is a dog, in the sun. It")
    monkeypatch.setattr("acd.methods.endings._MAX_REPETITION_COUNT", 2)
    vlm, image = VLM(model_directory), records[0].image
    set_distillation_config(monkeypatch, loop_fraction=0)
    _, expected_probs = format_targets(vlm, image)
    set_distillation_config(monkeypatch, loop_fraction=1)

    text, probs = format_targets(vlm, image)

    assert text == "There is a dog, a dog[.], a dog[.], in the sun.\n\nThe cat is near a teddy bear."
    has_loss, is_soft = probs.any(1), probs[:, 0] < 1
    # The distribution at the start of the loop also applies after it.
    assert probs[has_loss & is_soft].unique_consecutive(dim=0).equal(expected_probs[expected_probs[:, 0] < 1])
    assert has_loss.sum() == len(expected_probs) + 1 + text.count("[.]")


@pytest.mark.usefixtures("fixed_drafts")
@pytest.mark.parametrize(
    ("detail", "expected"),
    [
        ("The cat is on a pizza.\n\nThe", "The cat is on a pizza."),
        ('A cat is near it. The sign reads "STOP." It', 'A cat is near it. The sign reads "STOP."'),
        ("The bus has the number 42. It", "The bus has the number 42."),
        ("The cat is on a pizza. It costs $12.50 at St. Louis", "The cat is on a pizza."),
        ("The cat is on a pizza.\n1. The", "The cat is on a pizza."),
    ],
)
def test_last_sentence_keeps_teacher_distribution(model_directory, records, monkeypatch, detail, expected):
    monkeypatch.setitem(DRAFT_TEXTS, DRAFT_CONFIG.detail_prompt, detail)
    vlm, image = VLM(model_directory), records[0].image

    caption, _, probs = build_teacher_targets(vlm.chat_encoder, image, compute_drafts(vlm, image))

    assert vlm.chat_encoder.tokenizer.decode(caption.ids[caption.is_label][:-1]).endswith(f"\n\n{expected}")
    assert (probs[-5:-1, 0] < 1).all()


def compute_reference_teacher(draft, reward, vocab_size):
    """Return the teacher's probabilities at each token of `draft`, of shape (token_count, vocab_size)."""
    config = DISTILLATION_CONFIG
    weights = draft.log_probs.double().exp() ** (1 + config.alpha) / draft.text_log_probs.double().exp() ** config.alpha
    weights *= (draft.log_odds - config.threshold).sigmoid() ** config.penalty
    weights *= (reward * draft.is_new * draft.log_odds.sigmoid()).exp()
    probs = (weights / weights.sum(1, keepdim=True)).float()
    return torch.zeros(len(probs), vocab_size).scatter(1, draft.candidate_ids, probs)


@pytest.mark.usefixtures("conversations")
def test_conversation_answers_follow_log_odds(records):
    image = records[0].image
    general_pairs = generate_general_answers(None, [image])[image.digest]
    turns = build_conversation(image, general_pairs, {"elephant": -1, "tree": -6})
    assert [turn.role for turn in turns] == ["user", "assistant"] * 3
    questions = {answer.text: question.text for question, answer in batched(turns, 2, strict=True)}
    assert "an elephant" in questions["Yes."]
    assert "a tree" in questions["No."]
    assert questions["Red."] in RETENTION_CONFIG.general_questions


@pytest.mark.usefixtures("conversations")
@pytest.mark.parametrize("response", [Response("It is a", is_truncated=True), Response("")])
def test_conversation_omits_incomplete_answer(records, monkeypatch, response):
    monkeypatch.setattr("acd.methods.retention.generate", lambda *_, **__: [response])
    assert generate_general_answers(None, [records[0].image]) == {records[0].image.digest: []}


@pytest.mark.usefixtures("fixed_drafts", "conversations")
@pytest.mark.parametrize("model_type", ["qwen2_vl", "llava"])
def test_step_matches_reference_loss_and_weights(run_training, get_tiny_model, records, model_type, monkeypatch):
    set_distillation_config(monkeypatch, min_overview_tokens=100, loop_fraction=0)  # no exits
    model_directory = get_tiny_model(model_type)
    records = vary_image_sizes(records)[:2]
    initial_run, _ = run_training("initial", model_directory, records, method="acd-plus", lr=0)
    trained_run, (row,) = run_training("trained", model_directory, records, method="acd-plus", lr=1e-3)

    vlm, reference = VLM(model_directory), ReferenceModel(model_directory, initial_run)
    divergences = []
    for record in records:
        overview, detail = drafts = compute_drafts(vlm, record.image)
        caption, _, _ = build_teacher_targets(vlm.chat_encoder, record.image, drafts)
        text = reference.tokenizer.decode(caption.ids[caption.is_label][:-1]).strip()
        logits, _, labels = reference.forward(Record([("user", caption.question), ("assistant", text)], record.image))
        teacher_probs = torch.nn.functional.one_hot(labels, logits.shape[1]).float()

        overview_length = next(index for index, token_id in enumerate(labels) if token_id != overview.token_ids[index])
        overview_probs = compute_reference_teacher(overview, DISTILLATION_CONFIG.overview_reward, logits.shape[1])
        teacher_probs[:overview_length] = overview_probs[:overview_length]
        detail_probs = compute_reference_teacher(detail, 0, logits.shape[1])
        detail_length = detail.token_ids.tolist().index(labels[-2]) + 1  # up to the first period
        for offset in range(1, detail_length + 1):
            if labels[-1 - offset] != detail.token_ids[detail_length - offset]:
                break  # the first word is tokenized differently after the paragraph break
            teacher_probs[-1 - offset] = detail_probs[detail_length - offset]
        assert offset > detail_length / 2
        divergences.append((teacher_probs.xlogy(teacher_probs) - teacher_probs * logits.log_softmax(1)).sum(1))

        log_odds = get_object_log_odds(reference.tokenizer, overview) | get_object_log_odds(reference.tokenizer, detail)
        turns = build_conversation(
            record.image, generate_general_answers(vlm, [record.image])[record.image.digest], log_odds
        )
        logits, _, labels = reference.forward(Record(turns, record.image))
        divergences.append(torch.nn.functional.cross_entropy(logits, labels, reduction="none"))
    expected_loss = torch.cat(divergences).mean()
    assert row["loss_kl"] == pytest.approx(expected_loss.item(), rel=1e-4)

    initial_weights = reference.get_trainable_weights()
    lora_parameters = [parameter for name, parameter in reference.model.named_parameters() if "lora_" in name]
    expected_loss.backward()
    torch.nn.utils.clip_grad_norm_(lora_parameters, 1)
    torch.optim.AdamW(lora_parameters, lr=1e-3, weight_decay=0).step()
    weight_update = ReferenceModel(model_directory, trained_run).get_trainable_weights() - initial_weights
    expected_update = reference.get_trainable_weights() - initial_weights
    assert compute_relative_error(weight_update, expected_update) < 1e-2


@pytest.mark.usefixtures("llava_file")  # writes the records' images and train.json to tmp_path
def test_image_directory_trains_same_adapter_as_records(run_training, model_directory, records, tmp_path):
    (tmp_path / "._0.png").write_text("a macOS metadata file")
    (tmp_path / "phone.heic").write_text("a format that Pillow does not read")
    run_directory = tmp_path / ".hidden-run"
    paths = ["--model", str(model_directory), "--images", str(tmp_path), "--out", str(run_directory)]
    with pytest.warns(UserWarning, match="2 files .*: phone.heic, train.json"):
        main(["train", "--method", "acd-plus", *paths])

    images = [LazyImage.from_source(path) for path in sorted(tmp_path.glob("[0-9].png"))]
    records = [replace(record, image=image) for record, image in zip(records, images, strict=True)]
    expected_run, _ = run_training(records=records, method="acd-plus")
    assert read_adapter_bytes(run_directory) == read_adapter_bytes(expected_run)
    assert read_json(run_directory / "run.json")["records"] == 4


def test_trainer_requires_train_dataset_for_other_methods(model_directory, tmp_path):
    with pytest.raises(InputError, match=r"train_dataset \(--data\) is required for method='acd', got None"):
        ACDTrainer(model_directory, ACDConfig(out=tmp_path / "run"), images=tmp_path)


def test_trainer_requires_train_dataset_or_images(model_directory, tmp_path):
    with pytest.raises(InputError, match=r"requires train_dataset \(--data\) or images \(--images\)"):
        ACDTrainer(model_directory, ACDConfig(out=tmp_path / "run", method="acd-plus"))


def test_step_without_images_is_skipped(run_training, records):
    text_record = Record((Turn("user", "Why?"), Turn("assistant", "Because.")))
    _, log = run_training(records=[records[0], text_record], method="acd-plus", batch_size=1)
    assert sorted(row["loss_kl"] is None for row in log) == [False, True]


def test_training_from_adapter_resumes_and_updates_only_lora_weights(run_training, monkeypatch):
    initial_run, _ = run_training("initial", lr=1e-2)
    settings = {"model": initial_run, "method": "acd-plus", "batch_size": 1, "save_steps": 1}
    uninterrupted_run, _ = run_training("uninterrupted", **settings)
    original_step = ACDPlus.step
    step_counter = count()

    def interrupt_third_step(method, batch):
        if next(step_counter) == 2:
            raise KeyboardInterrupt
        return original_step(method, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(ACDPlus, "step", interrupt_third_step)
        run_training("resumed", **settings)
    resumed_run, _ = run_training("resumed", **settings)
    assert read_adapter_bytes(resumed_run) == read_adapter_bytes(uninterrupted_run)

    initial_weights = load_file(initial_run / ADAPTER_FILE)
    trained_weights = load_file(uninterrupted_run / ADAPTER_FILE)
    changed_names = {name for name in initial_weights if not initial_weights[name].equal(trained_weights[name])}
    assert changed_names == {name for name in initial_weights if "lora_" in name}


@pytest.mark.usefixtures("fixed_drafts")
@pytest.mark.parametrize(
    ("model_type", "settings"), [("llava", {"precision": "bfloat16"}), ("idefics3", {"full": True})]
)
def test_bfloat16_and_full_fine_tuning_start_at_default_loss(run_training, get_tiny_model, model_type, settings):
    model_directory = get_tiny_model(model_type)
    _, default_log = run_training("default", model_directory, method="acd-plus", batch_size=4)
    _, log = run_training("variant", model_directory, method="acd-plus", batch_size=4, **settings)
    assert log[0]["loss_kl"] == pytest.approx(default_log[0]["loss_kl"], rel=0.05)


def test_resume_rejects_changed_distillation_config(run_training, monkeypatch):
    run_training(method="acd-plus")
    monkeypatch.setattr(ACDPlus, "fixed", DISTILLATION_CONFIG._replace(alpha=3))
    with pytest.raises(InputError, match="recipe differs"):
        run_training(method="acd-plus")


def test_method_defaults_apply_unless_overridden():
    default_config = ACDConfig(out="unused", method="acd-plus")
    assert default_config.lr > 1e-4
    assert default_config.batch_size == 2

    explicit_config = ACDConfig(out="unused", method="acd-plus", lr=1e-5)
    assert explicit_config.lr == 1e-5
    assert explicit_config.batch_size == 2

    assert ACDConfig(out="unused", method="acd-plus", full=True).lr == 1e-5
