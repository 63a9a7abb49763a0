"""Bringing what earlier releases stored up to date. Each function runs where its record is read, and nowhere else."""

from typing import Any

LOCAL_MODEL = "a local model"


def upgrade_notes(notes: dict[str, Any]) -> dict[str, Any]:
    """Return a model's notes in today's form, in which `ModelInfo` reads them."""
    training = dict(notes.get("training") or {})
    if not training:
        return notes
    # Release 0.1.0 recorded the name of a local base model, which may hold a person's.
    if training.get("base_model") and not training.get("base_model_id"):
        training["base_model"] = LOCAL_MODEL
    # Release 0.2.0 checked for copies, but knew its pictures only by their count. Its runs were the first with an id.
    if "sources" not in training:
        training["sources"] = [{"count": training["pictures"]}] if {"run", "pictures"} <= training.keys() else []
    # Its verdicts name only a step, which for a student is its teacher's. Later weights copy no less.
    if (verdict := training.get("copies")) and "checked" not in verdict:
        is_inherited = "student" in notes
        counts = is_inherited or verdict.get("is_copying") or verdict.get("step") == training.get("steps")
        training["copies"] = verdict | {"checked": [None], "is_inherited": is_inherited} if counts else None
    return notes | {"training": training}


def upgrade_settings(state: dict[str, Any], marker: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a checkpoint's `state` in today's form. `marker` has the flags in its run's folder."""
    settings = state["settings"]
    if state["format_version"] < 2:
        # The first releases left some settings to the marker, and took columns where they had no effect.
        flags = {} if "checkpointing_steps" in settings else marker
        flags = flags | dict.fromkeys(("label_column", "image_column", "dataset_config_name"))
        implied = {"class_conditional": state["data"]["labels"] is not None, "has_own_loss": False}
        implied |= {"augment": False, "allow_copies": False, "has_default_length": False}
        settings = flags | implied | settings
    if state["format_version"] < 3:
        settings = {"autoguidance": False, "autoguidance_scale": 1.0} | settings
    if state["format_version"] < 4:
        settings = {"clusters": False} | settings
    return settings
