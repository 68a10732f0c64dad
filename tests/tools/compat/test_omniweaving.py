"""OmniWeaving's command line, checkpoints and LoRAs."""

import json
import tomllib
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

from kinoloom import InputError, train
from kinoloom.app.cli import main
from kinoloom.app.recipe import load_recipe
from kinoloom.families import open_family
from kinoloom.families.common.files import read_tensors
from kinoloom.families.omniweaving.family import OmniWeavingSettings
from kinoloom.tools.compat.omniweaving_flags import translate
from tests.miniatures import hunyuan15
from tests.support import metrics, write_clips

EVERY_FLAG = """--pretrained_model_root ckpts --output_dir out --seed 7 --dtype fp32 --learning_rate 2e-5
--weight_decay 0.1 --max_steps 1000 --warmup_steps 40 --gradient_accumulation_steps 4 --max_grad_norm 0.5 --use_muon off
--train_timestep_shift 2 --flow_snr_type mode --batch_size 2 --num_workers 3 --save_interval 200 --log_interval 5
--deepstack 4 8 --setclip no --enable_fsdp --enable_gradient_checkpointing 0 --sp_size 4 --dp_replicate 2
--validation_interval 100 --validation_prompts one two --validation_timestep_shift 6 --validate_video_length 9
--use_lora --lora_r 4 --lora_alpha 2 --lora_dropout 0.1 --lora_target_modules img_attn_q
--dataloader_probs t2v:0.25,i2v:0.75,v2v:0"""
QUICK = "cache.workers=0", "validation.prompts=[]", "model.templates=own", "model.deepstack_layers=[1,3]"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def moved(flags, *options):
    main(["init", str(write_clips(Path("clips"), 2)), "--from", "omniweaving", *options, "--", *flags.split()])
    return Path("recipe.toml")


def test_every_flag_finds_its_key(capsys):
    recipe = tomllib.loads(moved(EVERY_FLAG, "--ranks", "16").read_text())
    assert recipe.pop("data")[0]["tasks"] == {"t2v": 0.25, "i2v": 0.75}
    assert recipe.pop("train") == {
        "steps": 250,
        "warmup_steps": 10,
        "save_every": 50,
        "batch": 2 * (16 // 4) * 4,
        "micro_batch": 2,
        "learning_rate": 2e-5,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "shift": 2,
        "timesteps": "mode",
        "optimizer": "adamw",
        "checkpointing": "none",
        "precision": "float32",
    }
    assert recipe == {
        "output": "out",
        "seed": 7,
        "model": {"family": "omniweaving", "path": "ckpts", "setclip": False, "deepstack_layers": [4, 8]},
        "lora": {"rank": 4, "alpha": 2, "dropout": 0.1, "targets": ["transformer_blocks.*.attn.to_q"]},
        "parallel": {"sequence": 4, "shard": 8},
        "cache": {"workers": 3, "dtype": "float32"},
        "validation": {"every": 25, "shift": 6, "frames": 9, "prompts": ["one", "two"]},
    }
    said = capsys.readouterr().err
    assert "--log_interval has no effect" in said
    assert "torchrun --nproc-per-node 16" in said


def test_upstreams_defaults_win_over_ours(capsys):
    recipe = load_recipe(moved("--use_lora=yes --deepstack --dataloader_probs tiv2v:1"))
    assert (recipe.train.learning_rate, recipe.train.steps, recipe.train.batch) == (1e-5, 10_000, 1)
    assert (recipe.lora.rank, recipe.lora.alpha, recipe.lora.targets) == (8, 16, "all")
    assert recipe.model.deepstack == "off"
    assert "No clip of this source serves tiv2v" in capsys.readouterr().err


def test_lora_flags_without_a_lora_are_explained():
    result = translate(["--lora_r", "4", "--pretrained_lora_path", "x"])
    assert not any(key.startswith("lora") for key in result.values)
    assert sum("has no effect without --use_lora" in note for note in result.notes) == 2


def test_a_checkpoint_on_another_machine_is_named_all_the_same():
    flags = ["--resume_from_checkpoint", "far/checkpoint-400", "--gradient_accumulation_steps", "4"]
    whole, adapted = translate(flags), translate([*flags, "--use_lora"])
    assert (whole.values["model.transformer"], whole.values["train.steps"]) == (Path("far/checkpoint-400"), 2400)
    assert adapted.values["lora.path"] == Path("far/checkpoint-400/lora/default")
    for each in whole, adapted:
        assert (each.values["train.optimizer_from"], each.values["train.warmup_steps"]) == (
            Path("far/checkpoint-400"),
            0,
        )
    assert any("is not here" in note for note in whole.notes)


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("--lr 1", "unrecognized arguments: --lr"),
        ("--use_muon maybe", "invalid boolean"),
        ("--batch_size 0", "at least 1"),
        ("--sp_size 3", "does not divide --ranks 8"),
        ("--dataloader_probs t2v:0.5", "sums to 0.5"),
        ("--dataloader_probs t2i:1", "t2i:1"),
        ("--use_lora --lora_target_modules to_q", "ends no linear layer"),
        ("--use_lora --pretrained_lora_path .", "not a LoRA"),
        ("--resume_from_checkpoint .", "name a checkpoint-N"),
    ],
)
def test_bad_flags_are_refused(flags, fault):
    with pytest.raises(InputError, match=fault):
        translate(flags.split(), 8)


def test_native_targets_name_real_layers():
    layers = [name for name, module in hunyuan15.transformer().named_modules() if isinstance(module, torch.nn.Linear)]

    def chosen(*endings):
        targets = translate(["--use_lora", "--lora_target_modules", *endings]).values["lora.targets"]
        return {name for name in layers if any(fnmatchcase(name, target) for target in targets)}

    assert chosen("txt_attn_proj") == {f"transformer_blocks.{block}.attn.to_add_out" for block in (0, 1)}
    assert chosen("double_blocks.1.img_mlp.fc2") == {"transformer_blocks.1.ff.net.2"}
    attention = [f"{stream}_attn_{part}" for stream in ("img", "txt") for part in ("q", "k", "v", "proj")]
    rest = ["linear", "fc1", "fc2", "fc3", "self_attn_qkv", "self_attn_proj", *"0123", "linear_1", "linear_2"]
    assert set(layers) - chosen(*attention, *rest) == {"context_embedder.proj_in"}


def test_a_run_starts_from_a_training_checkpoint(omniweaving, capsys):
    trained = {name: tensor * 0.5 for name, tensor in read_tensors(Path(omniweaving["path"], "transformer"))}
    dcp.save({"model": trained}, checkpoint_id="checkpoint-6/transformer", no_dist=True)
    flags = f"--pretrained_model_root {omniweaving['path']} --resume_from_checkpoint checkpoint-6"
    recipe = moved(f"{flags} --use_muon 0 --max_steps 7")
    assert "the weights carry over" in capsys.readouterr().err

    base, ours = (
        dict(open_family(OmniWeavingSettings.parse(omniweaving | extra)).weights())
        for extra in ({}, {"transformer": load_recipe(recipe).model.transformer})
    )
    torch.testing.assert_close(ours, {name: tensor * 0.5 for name, tensor in base.items()}, atol=0, rtol=0)
    assert len(metrics(train(recipe, *QUICK))) == 1


def test_a_run_continues_a_lora_checkpoint(omniweaving):
    layers = [f"double_blocks.{block}.img_attn_q" for block in (0, 1)]
    shapes = {"lora_A.weight": (3, 32), "lora_B.weight": (32, 3)}
    tensors = {f"{layer}.{part}": torch.ones(shape) for layer in layers for part, shape in shapes.items()}
    (folder := Path("checkpoint-1/lora/default")).mkdir(parents=True)
    config = {"lora_adapter_metadata": json.dumps({"r": 3, "lora_alpha": 6, "lora_dropout": 0.0})}
    save_file(tensors, folder / "pytorch_lora_weights.safetensors", config)
    recipe = moved(
        f"--pretrained_model_root {omniweaving['path']} --resume_from_checkpoint checkpoint-1 --use_lora --max_steps 2"
    )
    lora = load_recipe(recipe).lora
    assert (lora.path, lora.rank, lora.alpha) == (str(folder.absolute()), 3, 6)
    continued = metrics(train(recipe, *QUICK), "loss")
    assert continued != metrics(train(recipe, *QUICK, "output=fresh", "lora={rank=3}"), "loss")


def test_a_loras_checkpoint_is_not_taken_for_whole_weights(omniweaving):
    state = {"model": {"double_blocks.0.img_attn_q.lora_A.default.weight": torch.ones(1)}}
    dcp.save(state, checkpoint_id="checkpoint-1/transformer", no_dist=True)
    with pytest.raises(InputError, match=r"set lora\.path"):
        dict(open_family(OmniWeavingSettings.parse(omniweaving | {"transformer": "checkpoint-1"})).weights())
