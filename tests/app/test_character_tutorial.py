"""The Wan 2.2 character tutorial on a miniature, and what its readers search the manual for."""

import re
import shlex
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from kinoloom.app.cli import main
from tests.support import metrics, write_clip

DOCS = Path(__file__).parents[2] / "docs"
MINIATURE = ["sampling.steps=2", "train.swap_blocks=0", "train.precision=float32", "cache.workers=0"]
"""The miniature has one block, and a CPU is slow in bfloat16."""


@pytest.mark.slow
def test_a_musubi_command_and_a_folder_give_a_pair_of_files(tmp_path, monkeypatch):
    from tests.miniatures import releases

    monkeypatch.chdir(tmp_path)
    releases.wan_diffusers(tmp_path / "diffusers")
    releases.wan_comfyui(tmp_path / "diffusers", tmp_path / "models")
    for number in range(6):
        name, frames = (f"{number}.png", 1) if number % 2 else (f"{number}.mp4", 5)
        write_clip(Path("clips", name), number, f"a woman, take {number}", frames, fps=16)
    (loras := Path("ComfyUI/models/loras")).mkdir(parents=True)

    page = (DOCS / "tutorials/character.md").read_text("utf-8")
    for name, text in re.findall(r"```text\n# (\S+)\n(.*?)```", page, re.DOTALL):
        Path(name).write_text(text)
    *commands, copy = map(shlex.split, "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL)).splitlines())
    for _, *words in commands:
        main(words + MINIATURE * (words[0] == "train"))

    last = len(metrics("output/jane"))
    assert len(list(Path("output/jane/loras").glob("*.safetensors"))) == 4 * 2
    previewed = sorted(int(video.parent.name[5:]) for video in Path("output/jane/samples").rglob("0000.mp4"))
    assert previewed == [*range(0, last, 4 * 6), last]
    assert len(list(Path("output/jane/eval/grid").rglob("*.mp4"))) == 4 * 3 * 2
    verdict = re.search(r"Keep step (\d+)|evidence is too thin", Path("output/jane/report.html").read_text("utf-8"))
    for file in copy[1:-1]:
        chosen = Path(file.replace("STEP", verdict[1] or str(last)))
        (Path(copy[-1]) / chosen.name).write_bytes(chosen.read_bytes())
    high, low = map(load_file, sorted(loras.iterdir()))
    up = "diffusion_model.blocks.0.self_attn.q.lora_up.weight"
    assert high.keys() == low.keys()
    assert high[up].shape == (128, 16)
    assert high[up].any()
    assert low[up].any()
    assert (high[up] != low[up]).any()


@pytest.mark.parametrize(
    ("word", "answer"),
    [
        ("epoch", "train.epochs"),
        ("VRAM", "kinoloom plan"),
        ("regularisation", "regularisation = true"),
        ("network_dim", "lora.rank"),
        ("blocks_to_swap", "train.swap_blocks"),
        ("lightx2v", "--lora"),
    ],
)
def test_a_search_of_the_manual_finds_the_answer_on_the_same_line(word, answer):
    lines = (line for page in DOCS.rglob("*.md") for line in page.read_text("utf-8").splitlines())
    assert any(word in line and answer in line for line in lines)
