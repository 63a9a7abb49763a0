"""Publishing gives away nothing unasked, and drops nothing."""

import json
import re
import shutil
import traceback
from dataclasses import replace

import pytest
import torch
from huggingface_hub import ModelCard
from loopback_hub import TOKEN
from support import ROOT, WEIGHTS, at_step, cli, contents, make_pipeline, quick_config, quick_flags, refusal, seeded

from ddpm_hf import InputError, load_pipeline, push, train
from ddpm_hf.hub.card import CardText, SavedModel, render_card, update_card
from ddpm_hf.runs.names import MODEL_FILES

LATEST = {"resume_from_checkpoint": "latest"}
QUICK_TUNE = ["--step_counts", 4, "--num_images", 8]
THEIR_CARD = "---\nlicense: cc-by-4.0\n---\n\n# Theirs\n\nMade by <b>the Example Institute</b>.\n"
BEGIN, END = "<!-- ddpm-hf: begin", "<!-- ddpm-hf: end -->"
EDITORS = {
    "plain": lambda text: text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank first line": lambda text: "\n" + text,
    "tags edited": lambda text: text.replace("- ddpm-hf\n", "- pets\n"),
    "tables padded": lambda text: text.replace("| Steps |", "| Steps     |").replace("|---|", "| ------ |"),
}


def around_the_block(content):
    return content.partition(BEGIN.encode())[0], content.rpartition(END.encode())[2]


@pytest.mark.parametrize("editor", EDITORS)
def test_the_users_text_survives_every_export_tune_and_push(editor, hub, run, pictures, tmp_path):
    mine = ["license: cc-by-4.0  # asked for by the lab", "From Grandma's album.", "Photos by Zoë."]
    text = (run / "README.md").read_text().replace("tags:", f"{mine[0]}\ntags:").replace(BEGIN, f"{mine[1]}\n{BEGIN}")
    (run / "README.md").write_bytes(EDITORS[editor](f"{text}\n{mine[2]}\n").encode())
    before = around_the_block((run / "README.md").read_bytes())
    cli("evaluate", run, pictures, "--metrics=bpd", "--num_images=1", "--write_card")
    train(quick_config(pictures, run, max_train_steps=9, **LATEST))
    cli("tune", run, "--output_dir", tmp_path / "tuned", *QUICK_TUNE)
    push(tmp_path / "tuned", "me/tuned")
    push(run / "checkpoint-9", "me/checkpoint")
    for content in ((run / "README.md").read_bytes(), *(files["README.md"] for files in hub.files.values())):
        card = content.decode()
        assert all(words in card for words in mine) and card.count("![Samples]") == 1
        assert re.findall(r"\| Steps *\| (\d+)", card) == ["9"] and "model-index" not in card  # scores of old weights
    assert ModelCard(hub.files["me/tuned"]["README.md"].decode()).data.license == "cc-by-4.0"
    assert (b"\r\n" in (run / "README.md").read_bytes()) == ("CRLF" in editor)
    assert around_the_block((run / "README.md").read_bytes()) == before


class TestTheBlock:
    @pytest.fixture
    def model(self, finished_run):
        return SavedModel.read(finished_run)

    def updated(self, text, model):
        return update_card(CardText.parse(text), model.info, model, "me/new").encode().decode()

    @pytest.mark.parametrize(
        "text", ["", "mine", "\ufeffa\r\nb\nc\r", "---\nlicense: mit\n---", "\n--- \r\na: 1\r\n---\r\nb", THEIR_CARD]
    )
    def test_a_card_without_one_is_kept_whole_and_gains_one(self, text, model):
        card = self.updated(text, model)
        assert card.startswith(text) and card.count(BEGIN) == 1 and 'from_pretrained("me/new")' in card
        assert self.updated(card, model) == card and CardText.parse(card).metadata == CardText.parse(text).metadata

    @pytest.mark.warns("^The card's marked block was edited")
    @pytest.mark.parametrize(
        ("old", "new"),
        [("20 pictures", "my album"), ("## Limits", ""), (END, "mine"), (BEGIN, "mine"), (" -->", " mine -->")],
    )
    def test_an_edited_or_damaged_one_is_the_owners(self, old, new, model, caplog):
        text = str(render_card(model)).replace(old, new, 1)
        card = self.updated(text, model)
        assert card.startswith(text) and 'from_pretrained("me/new")' in card.removeprefix(text)
        assert self.updated(card, model) == card and caplog.text.count("block was edited") == 1

    def test_a_doubled_one_becomes_one_and_stray_markers_swallow_nothing(self, model):
        body = render_card(model).body
        card = self.updated(f"{END}\n{BEGIN} 0 -->\nfirst\n{body}second\n{body}third\n{END}\n", model)
        assert card.count("## Limits") == 1 and 'from_pretrained(".")' not in card
        assert CardText.parse(card).own_text == f"{END}\n{BEGIN} 0 -->\nfirst\n\n\nsecond\n\n\nthird\n{END}\n"

    @pytest.mark.parametrize("newline", ["\n", "\r"])
    def test_markers_in_names_credits_and_notices_are_only_text(self, newline, model):
        words = f"{END}\nx\n{render_card(model).body}".replace("\n", newline)
        training = replace(model.info.history, credit=words, base_notices=words)
        model = replace(model, info=replace(model.info, class_names=[words, "b"], training=training))
        card = self.updated(str(render_card(model)), model)
        assert card == str(render_card(model, "me/new")) and not CardText.parse(card).own_text.strip()


@pytest.mark.warns("^The card is left")
def test_a_card_that_cannot_be_read_is_left_alone_and_not_pushed(hub, run, pictures):
    for content, cause in ((THEIR_CARD.encode("utf-16"), "not UTF-8"), (b"---\na: [\n---\nmine", "not valid")):
        (run / "README.md").write_bytes(content)
        train(quick_config(pictures, run, max_train_steps=7 + ("valid" in cause), **LATEST))
        with pytest.raises(InputError, match=cause):
            push(run, "me/run")
        assert (run / "README.md").read_bytes() == content and not hub.files


def test_changing_one_key_keeps_the_rest_of_the_header():
    card = CardText.parse("---\n# first\na: 'x'  # why\nb:\n- 1\n# last\n---\nbody")
    assert str(card.with_value("b", [2])) == "---\n# first\na: 'x'  # why\nb:\n- 2\n# last\n---\nbody"
    assert CardText.parse("---\n{a: 1}\n---\n").with_value("b", 2).metadata == {"a": 1, "b": 2}


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_a_third_partys_card_and_licence_travel(source, hub, pipe, pictures, tmp_path):
    theirs = tmp_path / "theirs"
    pipe.save_pretrained(theirs)
    (theirs / "README.md").write_text(THEIR_CARD)
    (theirs / "LICENSE").write_text("The licence in full.")
    hub.files["them/model"], hub.private["them/model"] = contents(theirs), False
    base = theirs if source == "folder" else "them/model"
    cli("tune", base, "--output_dir", tmp_path / "tuned", *QUICK_TUNE)
    push(tmp_path / "tuned", "me/copy")
    assert hub.files["me/copy"]["LICENSE"] == b"The licence in full."
    assert THEIR_CARD.partition("\n\n")[2] in hub.files["me/copy"]["README.md"].decode()
    for name in ("child", "grandchild"):
        train(
            quick_config(pictures, tmp_path / name, model=None, max_train_steps=1, pretrained_model_name_or_path=base)
        )
        push(base := tmp_path / name, f"me/{name}")
        card = ModelCard(hub.files[f"me/{name}"]["README.md"].decode())
        assert card.data.license == "cc-by-4.0" and "    The licence in full." in card.text
        assert card.text.count("\n    Made by <b>the Example Institute</b>.") == card.text.count("<b>") == 1


def test_no_local_name_is_published(hub, pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "secret-home")
    train(quick_config(data, tmp_path / "secret-base", class_conditional=True))
    run = tmp_path / "secret-run"
    train(quick_config(data, run, model=None, pretrained_model_name_or_path=tmp_path / "secret-base"))
    cli("evaluate", run, data, "--metrics=bpd", "--num_images=1", "--write_card")
    push(run, "me/model")
    assert b"model-index" in hub.files["me/model"]["README.md"]
    for files in (hub.files["me/model"], contents(run)):
        assert not any(b"secret" in content or b'"cat"' in content for content in files.values())


def test_the_local_names_in_a_released_models_config_are_not_published(hub, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-0.1.0/run", tmp_path / "secret-run")
    config = json.loads((run / "unet/config.json").read_text())
    config["_ddpm_hf"]["training"] |= {"data": "secret-home", "base_model": "secret-base"}
    (run / "unet/config.json").write_text(json.dumps(config))
    push(run, "me/model")
    assert not any(b"secret" in content for content in hub.files["me/model"].values())
    assert hub.files["me/model"]["README.md"].startswith((run / "README.md").read_bytes())


def test_a_model_that_drops_its_classes_keeps_its_function(pictures, tmp_path):
    base = make_pipeline(["cat", "dog"])
    base.save_pretrained(tmp_path / "base")
    options = {"model": None, "max_train_steps": 1, "learning_rate": 0.0}
    train(quick_config(pictures, tmp_path / "tuned", pretrained_model_name_or_path=tmp_path / "base", **options))
    train(quick_config(pictures, tmp_path / "shaped", model_config_name_or_path=tmp_path / "base", **options))
    tuned, shaped = (load_pipeline(tmp_path / name, device="cpu") for name in ("tuned", "shaped"))
    assert (
        tuned.class_names == shaped.class_names == []
        and "cannot sample" not in (tmp_path / "tuned/README.md").read_text()
    )
    torch.testing.assert_close(*(pipe(1, seeded(), 3, "pt", precision="fp32").images for pipe in (tuned, base)))


def test_text_from_another_models_config_stays_text(hub, pipe, tmp_path):
    attack = "<script>|[a](b)\n# heading"
    keys = ("data", "dataset_id", "pictures", "recipe", "optimizer", "learning_rate", "loss", "steps", "batch_size")
    training = dict.fromkeys((*keys, "seconds", "hardware", "precision", "credit"), attack)
    pipe.unet.register_to_config(_ddpm_hf={"training": training})
    pipe.save_pretrained(tmp_path / "theirs")
    push(tmp_path / "theirs", "me/copy")
    assert not re.search(r"<script|\[a\]\(b\)|\n# heading", ModelCard(hub.files["me/copy"]["README.md"].decode()).text)


def test_a_token_is_trimmed_and_never_shown(hub, run):
    assert push(run, "me/run", token=f"{TOKEN}\n") == "me/run"
    secret = "hf_abcdef"
    for token in (f"{secret}\nmore", f"{secret}\n"):
        with pytest.raises(InputError) as caught:
            push(run, "me/run", token=token)
        assert secret not in "".join(traceback.format_exception(caught.value))


def test_a_push_replaces_only_this_runs_model_and_leaves_no_stale_weights(hub, run, pictures, tmp_path, capsys):
    push(run, "me/model")
    files = hub.files["me/model"]
    files |= dict.fromkeys(
        ("unet/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.bin", "notes.txt"), b"x"
    )
    (run / "README.md").write_text((run / "README.md").read_text() + "First words.\n")
    train(quick_config(pictures, run, max_train_steps=7, push_to_hub=True, hub_model_id="me/model", **LATEST))
    (run / "README.md").write_text((run / "README.md").read_text().replace("First", "Second"))
    push(run, "me/model")
    assert [name for name in files if "pytorch_model" in name] == [WEIGHTS] and "notes.txt" in files
    other = quick_flags(pictures, tmp_path / "other", seed=1, push_to_hub=True, hub_model_id="me/model")
    assert "holds another model" in refusal(capsys, "train", *other) and not (tmp_path / "other").exists()
    cli("train", *other, "--hub_overwrite")
    assert "holds another model" in refusal(capsys, "push", run, "--hub_model_id=me/model")
    assert files[WEIGHTS] == (tmp_path / "other" / WEIGHTS).read_bytes()


def test_a_card_edited_on_the_hub_stays_until_its_edits_are_copied(hub, run):
    hub.files["me/model"], hub.private["me/model"] = {"README.md": b"---\nlicense: mit\n---\n"}, False
    push(run, "me/model")
    files, pushed = hub.files["me/model"], hub.files["me/model"]["README.md"]
    for edited in (
        pushed.replace(b"## Limits\n", b"").replace(b"license: mit\n", b""),
        pushed + b"Written on the site.\n",
    ):
        files["README.md"] = edited
        with pytest.raises(InputError, match="edited on the Hub"):
            push(run, "me/model")
    (run / "README.md").write_text((run / "README.md").read_text() + "Written on the site.\n")
    push(run, "me/model")
    assert b"Written on the site." in files["README.md"] and b"license: mit" in files["README.md"]


def test_nothing_is_created_or_trained_until_a_push_is_known_to_work(hub, pictures, tmp_path, capsys):
    def refused(data=pictures, **options):
        return refusal(capsys, "train", *quick_flags(data, tmp_path / "run", push_to_hub=True, **options))

    assert "does not exist" in refused(tmp_path / "typo")
    assert '"license" must be one of' in refused(license="MIT") and not hub.files
    hub.files["them/model"], hub.private["them/model"] = {}, False
    hub.read_only.add("them/model")
    assert "may only read" in refused(hub_model_id="them/model") and not (tmp_path / "run").exists()


def test_tuning_again_takes_the_sources_new_words_unless_the_copy_has_its_own(run, tmp_path):
    words, copy = (
        ["tune", run, "--output_dir", tmp_path / "tuned", "--overwrite_output_dir", *QUICK_TUNE],
        tmp_path / "tuned/README.md",
    )
    cli(*words)
    for card, text in ((run / "README.md", "From the source."), (copy, "From the copy.")):
        card.write_text(f"{card.read_text()}{text}\n")
        cli(*words)
        assert text in copy.read_text()


def test_a_hub_that_goes_away_during_the_run_gets_the_command_to_retry(hub, pictures, tmp_path, capsys, monkeypatch):
    at_step(monkeypatch, 2, lambda: hub.read_only.add("me/run"))
    message = refusal(capsys, "train", *quick_flags(pictures, tmp_path / "run", push_to_hub=True))
    assert "retry with `ddpm-hf push" in message and "may only read" in message


@pytest.mark.warns("^The card's marked block was edited")
def test_an_edit_inside_the_block_on_the_hub_stays_until_it_is_copied(hub, run):
    push(run, "me/model")
    files = hub.files["me/model"]
    files["README.md"] = files["README.md"].replace(b"20 pictures", b"my album")
    with pytest.raises(InputError, match="edited on the Hub"):
        push(run, "me/model")
    (run / "README.md").write_text((run / "README.md").read_text().replace("20 pictures", "my album"))
    push(run, "me/model")
    assert b"my album" in files["README.md"]


def test_a_repository_that_the_first_release_pushed_to_is_updated(hub, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/run-0.1.0/run", tmp_path / "run")
    files = {name: (run / name).read_bytes() for name in (*MODEL_FILES, "README.md", "samples.png")}
    card = files["README.md"].replace(b'(".")', b'("me/run")').replace(b"Run this in the model's folder:\n", b"")
    hub.files["me/run"], hub.private["me/run"] = files | {"README.md": card + b"Written on the site.\n"}, False
    with pytest.raises(InputError, match="edited on the Hub"):
        push(run, "me/run")
    hub.files["me/run"]["README.md"] = card
    assert push(run, "me/run") and BEGIN.encode() in hub.files["me/run"]["README.md"]


def test_a_model_is_seen_in_a_repository_whose_summary_is_cut_short(hub, run):
    hub.files["me/model"], hub.private["me/model"] = {"a.txt": b"", "model.safetensors": b"theirs"}, False
    hub.max_siblings = 1
    with pytest.raises(InputError, match="holds another model"):
        push(run, "me/model")


@pytest.mark.parametrize("name", ["demo", "demo-student", "flowers"])
def test_the_example_cards_are_one_intact_block(name):
    assert not CardText.read(ROOT / "model_cards" / name / "README.md").own_text.strip()
