import pkgutil
import re
import runpy
import shlex
import sys

import pytest
from PIL import Image
from support import ROOT, write_pictures

from ddpm_hf.cli import build_parser

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


@pytest.mark.pretrained
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_snippets_run(page, pipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pictures(tmp_path / "photos", 4, (32, 32))
    pipe.save_pretrained("my-model")
    exec("\n".join(blocks(page, "python")).replace("num_inference_steps=1000", "num_inference_steps=50"), {})


@each_page
def test_commands_parse_and_links_lead_somewhere(page):
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = re.sub(r"^accelerate launch.*-m ddpm_hf", "ddpm-hf", line)
        line = re.sub(r"^accelerate launch.*examples/train.py", "ddpm-hf train", line)
        if line.startswith("ddpm-hf "):
            assert build_parser().parse_args(shlex.split(line, comments=True)[1:]).run
    for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_each_equation_names_real_code():
    names = re.findall(r"`(\w+\.[\w.]+)`", (ROOT / "docs/equations.md").read_text().partition("|---|")[2])
    assert len(names) > 15 and all(pkgutil.resolve_name(f"ddpm_hf.{name}") for name in names)


@pytest.mark.pretrained
@pytest.mark.parametrize(("script", "result"), [("sample.py", "samples.png"), ("inpaint.py", "inpainted.png")])
def test_examples_run(script, result, pictures, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, str(pictures / "cat/000.png")])
    runpy.run_path(str(ROOT / "examples" / script))
    assert Image.open(result).width == 266
