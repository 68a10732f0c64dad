"""musubi-tuner's cache files."""

import json
from importlib import import_module
from pathlib import Path

import pytest
import tomli_w
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from kinoloom import InputError, fill_cache, read_video, train
from kinoloom.app.commands.cache_musubi import export_cache, import_cache
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.index.scanner import Scanner
from kinoloom.data.settings import DataSettings
from kinoloom.engine.cache.store import Store, tensors
from kinoloom.families import FAMILIES
from kinoloom.families.common.codec import to_tensor
from kinoloom.io.media import write_video
from kinoloom.tools.compat.musubi_cache import files_of
from kinoloom.tools.compat.musubi_tensors import Hunyuan, Kandinsky, Wan
from tests.support import frames_of, metrics, write_clip, write_clips, write_recipe

NAMES = json.loads((Path(__file__).parents[2] / "vectors/musubi.json").read_text())["cache_names"]
MODELS = {"hv15": ("hunyuan15", Hunyuan), "k5": ("kandinsky5", Kandinsky), "wan": ("wan", Wan)}
I2V = {"tasks": {"i2v": 1}}


@pytest.mark.parametrize("case", NAMES, ids=lambda case: case["file"])
def test_names_are_musubis(tmp_path, case):
    family, model = FAMILIES[MODELS[case["architecture"]][0]], MODELS[case["architecture"]][1]
    file, keys = tmp_path / case["file"], ["resolution"]
    if case["kind"] == "image":
        Image.new("RGB", case["source_size"]).save(file)
        keys += ["enable_bucket", "bucket_no_upscale"]
    else:  # musubi always buckets the videos that it caches
        write_video(tmp_path / "a.mp4", frames_of(0, case["frame_count"], case["source_size"]), family.geometry.fps)
        (tmp_path / "a.mp4").rename(file)
        keys += ["frame_extraction", "target_frames"]
    file.with_suffix(".txt").write_text("a")
    data_set = {f"{case['kind']}_directory": str(tmp_path), "enable_bucket": True} | {key: case[key] for key in keys}
    (tmp_path / "set.toml").write_text(tomli_w.dumps({"datasets": [data_set]}))
    table = DataSettings.parse({"source": str(tmp_path / "set.toml")})
    (source,) = Corpus.scan([table], family.geometry, Scanner(tmp_path / ".index")).sources
    assert {file.name for file in files_of(source, model(None))} == {*case["latent_files"], case["text_file"]}


def shapes(path):
    return {name: list(tensor.shape) for name, tensor in load_file(path).items()}


def test_hunyuans_files_hold_the_unscaled_mode(tmp_path, hunyuan):
    from diffusers import AutoencoderKLHunyuanVideo15

    clip = write_clip(tmp_path / "clips/a.mp4", 0, "no quotes")
    export_cache(write_recipe(tmp_path, "clips", model=hunyuan, data=I2V), tmp_path / "out")
    window, text = tmp_path / "out/a_00000-009_0032x0032_hv15.safetensors", tmp_path / "out/a_hv15_te.safetensors"
    vae = AutoencoderKLHunyuanVideo15.from_pretrained(hunyuan["path"], subfolder="vae")
    mode = vae.encode(to_tensor(read_video(clip), "cpu", torch.float32)).latent_dist.mode()[0]
    image = torch.zeros(5, 3, 2, 2)
    image[:4, 0], image[4, 0] = mode[:, 0], 1
    stored = load_file(window)
    assert stored.pop("siglip_float32").shape == (4, 8)
    torch.testing.assert_close(stored, {"latents_3x2x2_float32": mode, "latents_image_3x2x2_float32": image})
    assert shapes(text).keys() == {"varlen_vl_embed_float32", "varlen_byt5_embed_float32"}
    assert shapes(text)["varlen_byt5_embed_float32"] == [0, 8]
    common = {"architecture": "hunyuan_video_1_5", "format_version": "1.0.1"}
    assert safe_open(window, "pt").metadata() == common | {"width": "32", "height": "32", "frame_count": "9"}
    assert safe_open(text, "pt").metadata() == common | {"caption1": "no quotes"}


def test_imported_entries_are_trained_on_only_when_chosen(tmp_path, hunyuan, loaded):
    tables = {"model": hunyuan, "lora": {"rank": 2}, "train": {"caption_dropout": 0.0, "steps": 1}}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 2), data=I2V, **tables)
    export_cache(recipe, tmp_path / "out", "cache.path=first", dtype="float16")
    loaded.clear()
    assert import_cache(recipe, tmp_path / "out") == {"latents": 2, "text": 2, "left_out": []}
    assert len(metrics(train(recipe, "cache.imported=true"))) == 1
    assert loaded == []
    assert fill_cache(recipe)["reused"] == {"latents": 0, "text": 0}
    with pytest.raises(InputError, match="would alter"):
        train(recipe, "train.steps=3")


@pytest.mark.parametrize(
    ("family", "variant", "task", "keys"),
    [
        ("hunyuan15", {}, "i2v", {"latents_3x2x2_float32": 4, "latents_image_3x2x2_float32": 5, "siglip_float32": 4}),
        ("kandinsky5", {}, "key_frames_to_v", {"latents_3x4x4_float32": 4, "latents_image_2x4x4_float32": 4}),
        ("wan", {"variant": "2.1-i2v"}, "i2v", {"latents_image_3x4x4_float32": 8, "clip_float32": 5}),
        ("wan", {"variant": "2.1-flf2v"}, "key_frames_to_v", {"latents_image_3x4x4_float32": 8, "clip_float32": 2}),
    ],
)
def test_a_round_trip_gives_back_our_entries(tmp_path, family, variant, task, keys):
    model = import_module(f"tests.miniatures.{family}").make(tmp_path / "model", **variant)
    tables = {"model": model, "train": {"caption_dropout": 0.0}}
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 1), data={"tasks": {task: 1}, "fps": 24}, **tables)
    export_cache(recipe, tmp_path / "out", "cache.path=ours")
    stored = load_file(next(tmp_path.glob("out/0_00000-009*")))
    assert {key: len(stored[key]) for key in keys} == keys
    import_cache(recipe, tmp_path / "out", "cache.path=theirs")
    again = fill_cache(recipe, "cache.path=theirs", "cache.imported=true")
    assert (again["encoded"], again["auxiliary"]["encoded"]) == ({"latents": 0, "text": 0}, 0)

    def contents(store):
        found = {}
        for key in store:
            entry = {name: x.float() for name, x in tensors(store.read(key)).items() if name != "std"}
            found[store.about(key).get("frames"), *((name, x.shape) for name, x in sorted(entry.items()))] = entry
        return found

    ours, theirs = (contents(Store.under(tmp_path / name)) for name in ("ours", "theirs"))
    if family == "kandinsky5":  # musubi's conditions are the window's own ends, not pictures encoded alone
        for frames, end in (("0-0", 0), ("8-8", -1)):
            ours[next(key for key in ours if key[0] == frames)] = {"mean": stored["latents_3x4x4_float32"][:, [end]]}
    torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=1e-3)


def test_files_that_do_not_fit_are_left_out_with_a_reason(tmp_path, hunyuan):
    recipe = write_recipe(tmp_path, write_clips(tmp_path / "clips", 3), model=hunyuan)
    export_cache(recipe, out := tmp_path / "out")
    (tmp_path / "clips/0.txt").write_text("edited since")
    next(out.glob("0_00000*")).write_bytes(b"half")
    next(out.glob("1_00000*")).unlink()
    save_file({"latents_3x2x2_float16": torch.zeros(16, 3, 2, 2)}, next(out.glob("2_00000*")))
    result = import_cache(recipe, out)
    assert (result["latents"], result["text"]) == (0, 2)
    for reason, fault in zip(result["left_out"], ("header", "edited since", "is not in", "[16, 3, 2, 2]"), strict=True):
        assert fault in reason


def test_what_musubi_cannot_hold_is_refused(tmp_path, hunyuan):
    for number, folder in enumerate("ab"):
        write_clip(tmp_path / f"clips/{folder}/same.mp4", number, "a", frames=13)
    recipe = write_recipe(tmp_path, "clips", model=hunyuan)
    for override, fault in (
        ("seed=1", "would share"),
        ("data.windows=random", "random"),
        ("model={family='nano'}", "nano"),
    ):
        with pytest.raises(InputError, match=fault):
            export_cache(recipe, tmp_path / "out", override)
    assert not (tmp_path / "out").exists()
