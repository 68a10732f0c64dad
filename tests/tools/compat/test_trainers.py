"""`init --from` for musubi-tuner, ai-toolkit and diffusion-pipe: each option is mapped or listed."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import pytest
import yaml

from kinoloom import InputError, init, train
from kinoloom.app.cli import main
from kinoloom.app.recipe import load_recipe
from kinoloom.tools.compat.trainers import shell, translate
from tests.support import metrics, write_clip, write_clips
from tests.upstream.support import vectors

EXAMPLES = Path(__file__).parents[3] / "examples/musubi"
DATASET = """[general]
resolution = [32, 32]
batch_size = 2
[[datasets]]
video_directory = "clips"
target_frames = [9]
num_repeats = 3
"""
WAN = "wan_train_network.py --dataset_config dataset.toml"
WORDS = ["accelerate", "launch", "wan_train_network.py", "--dit", "my models/low.pt", "--network_dim", "16", "--sdpa"]
JOB = """job: extension
config:
  name: jane
  process:
    - type: sd_trainer
      training_folder: out
      trigger_word: j4ne
      network: {type: lora, linear: 16, linear_alpha: 8, conv: 4}
      save: {save_every: 50, dtype: bf16}
      datasets:
        - {folder_path: clips, resolution: [32, 50], num_frames: 10, caption_dropout_rate: 0.05, flip_x: true}
        - {folder_path: others, resolution: 32, is_reg: true, shuffle_tokens: true}
      train:
        batch_size: 2
        gradient_accumulation: 3
        steps: 200
        lr: 1e-4
        optimizer: AdamW8bit
        optimizer_params: {weight_decay: 1e-4}
        timestep_type: linear
        noise_offset: 0.1
        ema_config: {use_ema: true, ema_decay: 0.99}
        diff_output_preservation: true
        diff_output_preservation_class: woman
      model: {name_or_path: someone/wan, arch: "wan22_14b:t2v", quantize: true}
      sample: {width: 40, height: 32, num_frames: 8, prompts: ["[trigger] waves"], neg: "", sample_steps: 4}
"""
PIPE = """output_dir = "out"
dataset = "folders.toml"
epochs = 30
micro_batch_size_per_gpu = 2
gradient_accumulation_steps = 2
pipeline_stages = 2
save_every_n_epochs = 5
activation_checkpointing = "unsloth"
pseudo_huber_c = 0.5
[model]
type = "wan"
ckpt_path = "/weights/Wan2.2-T2V-A14B"
transformer_path = "/weights/Wan2.2-T2V-A14B/high_noise_model"
transformer_dtype = "float8"
min_t = 0.875
[adapter]
type = "lora"
rank = 8
[optimizer]
type = "adamw_optimi"
lr = 2e-5
[monitoring]
wandb_api_key = "hunter2"
"""
FOLDERS = """resolutions = [32]
enable_ar_bucket = true
frame_buckets = [1, 9]
[[directory]]
path = "clips"
num_repeats = 4
[[directory]]
path = "others"
resolutions = [[64, 32]]
frame_buckets = [1]
mask_path = "masks"
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    write_clips(folder / "clips", 4)
    write_clip(folder / "others/0.png", 0, "a woman", frames=1)
    for name, text in {"dataset.toml": DATASET, "job.yaml": JOB, "pipe.toml": PIPE, "folders.toml": FOLDERS}.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture(autouse=True)
def _in_that_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("kinoloom.app.commands.init._fit_machine", lambda draft: [])  # it asks the Hub for the model


def moved(trainer, *arguments, **options):
    """The recipe's values, and its list of what was not carried over."""
    text = init(*arguments, moving_from=trainer, force=True, **options).read_text()
    return tomllib.loads(text), text.partition("# Not carried over:")[2]


def values(flags):
    return translate("musubi", shlex.split(f"{WAN} {flags}")).values


@pytest.mark.parametrize(
    "script",
    [
        'accelerate launch wan_train_network.py \\\n  --dit "my models/low.pt" \\  \n'
        "#  --seed 1 \\\n --network_dim 16 --sdpa",
        "#!/bin/sh\nexport M='my models'\naccelerate launch wan_train_network.py "
        '--dit "${M}/low.pt" --network_dim ${R:-16} --sdpa > log 2>&1',
        "accelerate launch wan_train_network.py --dit my\\ models/low.pt --network_dim 16 --sdpa  # don't forget",
        'REM Jane\'s\nset "M=my models"\naccelerate launch wan_train_network.py ^\n'
        ' --dit "%m%/low.pt" ^\n --network_dim 16 --sdpa',
        '$m = "my models"\n& accelerate launch wan_train_network.py `\n --dit "$m/low.pt" `\n --network_dim 16 --sdpa',
        "accelerate\u00a0launch wan_train_network.py\n \u2013dit \u201cmy models/low.pt\u201d\n"
        " --network_dim 16 --sdpa",
    ],
)
def test_a_command_is_the_same_from_any_shell(script):
    assert list(shell.commands(script)) == [WORDS]


@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.toml")), ids=lambda file: file.stem)
def test_the_examples_that_match_musubis_steps_are_what_their_commands_give(example):
    command = " ".join(re.findall(r"^#   (.*)", example.read_text(), re.MULTILINE))
    Path("example.toml").write_text(example.read_text())
    unlike = [
        "train.batch=2",
        "train.micro_batch=2",
        "train.checkpointing=none",
        "train.keep=all",
        "output=runs/recipe",
    ]
    expected = load_recipe("example.toml", [*unlike, "lora.export=comfyui"])
    assert load_recipe(init(command, moving_from="musubi", force=True)).to_dict() == expected.to_dict()


def test_a_script_for_windows_with_its_cache_commands():
    script = r"""@echo off
    python wan_cache_latents.py --dataset_config dataset.toml --vae D:\train\new\vae.pth --batch_size 4
    accelerate launch --num_processes 2 --mixed_precision bf16 src\musubi_tuner\wan_train_network.py ^
      --task t2v-A14B --dit models\low.safetensors --dit_high_noise models\high.safetensors --timestep_boundary 900 ^
      --optimizer_type AdamW8bit --optimizer_args weight_decay=0.1 "betas=(0.9, 0.99)" amsgrad=True ^
      --network_args loraplus_lr_ratio=4 rank_dropout=0.1 --gradient_accumulation_steps=3 --blocks_to_swap 20 ^
      --max_train_epochs 40 --max_train_steps 9 --lr_scheduler cosine --lr_warmup_steps 0.1 --fp8_base --fp8_scaled ^
      --sample_prompts prompts.txt --sample_every_n_epochs 5 --output_dir out --output_name jane --xformers ^
      --huggingface_token hunter2 --invented
    pause"""
    Path("train.bat").write_text(script, "utf-16", newline="\r\n")
    recipe, left = moved("musubi", "train.bat", trigger="j4ne")
    assert recipe.pop("train") == {
        "epochs": 40,
        "batch": 2 * 3 * 2,
        "micro_batch": 2,
        "optimizer": "adamw8bit",
        "learning_rate": 2e-6,
        "weight_decay": 0.1,
        "betas": [0.9, 0.99],
        "schedule": "cosine",
        "final_rate_share": 0,
        "warmup_steps": 4,  # a tenth of 40 epochs, each of 12 windows in one step
        "warmup_from_zero": True,
        "timesteps": "uniform",
        "shift": 1,
        "sigma_levels": 1000,
        "caption_dropout": 0,
        "precision": "bfloat16",
        "checkpointing": "none",
        "fp8": True,
        "swap_blocks": 20,
        "keep": "all",
    }
    assert recipe == {
        "output": "out/jane",
        "model": {
            "family": "wan",
            "transformer": "models/high.safetensors",
            "transformer_2": "models/low.safetensors",
            "vae": "D:/train/new/vae.pth",
            "expert_boundary": 0.9,
        },
        "data": [{"source": "dataset.toml", "fps": "source", "trigger": "j4ne"}],
        "lora": {"rank": 4, "alpha": 1, "plus_ratio": 4, "rank_dropout": 0.1, "shared": True, "export": "comfyui"},
        "cache": {"latents": "mean"},
        "validation": {"prompts_file": "prompts.txt", "every": 5},
    }
    listed = "batch_size max_train_steps optimizer_args.amsgrad xformers huggingface_token"
    assert set(re.findall(r"(?:#|,) +--([\w.]+)", left)) == {*listed.split(), "invented"}
    assert "hunter2" not in left


@pytest.mark.parametrize("flags", vectors("musubi_training")["rates"])
def test_a_schedule_keeps_the_rates_that_musubi_gave(flags):
    command = f"wan_train_network.py --dataset_config dataset.toml --max_train_steps 10 --learning_rate 1 {flags}"
    train = load_recipe(init(command, moving_from="musubi", force=True)).train
    rates = [train.learning_rate_at(step) for step in range(1, 11)]
    assert rates == pytest.approx(vectors("musubi_training")["rates"][flags], abs=1e-6)


def test_a_training_toml_gives_way_to_the_command_line():
    Path("args.toml").write_text(
        'dataset_config = "dataset.toml"\n[general]\ntask = "i2v-A14B"\nnetwork_dim = 8\nseed = 3\n'
        'network_args = ["loraplus_lr_ratio=2"]\ngradient_checkpointing = true\nfp8_base = false'
    )
    alone, _ = moved("musubi", "args.toml")
    assert alone["model"]["path"] == "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    assert (alone["data"][0]["tasks"], alone["train"]["checkpointing"]) == ({"i2v": 1}, "full")
    main(["init", "--from", "musubi", "--force", "--", "--config_file", "args", "\\", "--network_dim", "64"])
    assert tomllib.loads(Path("recipe.toml").read_text()) == alone | {"lora": alone["lora"] | {"rank": 64}}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--timestep_sampling sigmoid --discrete_flow_shift 5 --sigmoid_scale 2", {"shift": 1, "logit_std": 2}),
        ("--weighting_scheme logit_normal --logit_mean -0.5", {"timesteps": "lognorm", "logit_mean": 0.5}),
        ("--min_timestep 200 --max_timestep 875", {"min_sigma": 0.125, "max_sigma": 0.8}),
        ("--timestep_sampling logsnr --logit_mean -6", {"logsnr_mean": -6, "shift": None}),
        ("--optimizer_type prodigyopt.Prodigy --optimizer_args d_coef=2", {"prodigy_d_coef": 2, "weight_decay": 0}),
        ("--optimizer_type Lion --lr_warmup_steps 0.05", {"optimizer": "adamw", "warmup_steps": 80}),
        ("--gradient_checkpointing --gradient_checkpointing_cpu_offload", {"checkpointing": "offload"}),
    ],
)
def test_options_that_depend_on_others(flags, expected):
    found = values(flags)
    assert {name: found.get(f"train.{name}") for name in expected} == expected


@pytest.mark.parametrize(("limits", "expert"), [("--min_timestep 875", "high"), ("--max_timestep 875", "low")])
def test_one_expert_is_told_by_its_range(limits, expert):
    assert values(f"--task t2v-A14B --dit a.pt --timestep_sampling shift {limits}")["model.trains"] == expert


@pytest.mark.slow
def test_a_folder_and_another_model_take_the_place_of_the_jobs_and_it_trains():
    flags = f"{WAN} --dit a.pt --max_train_epochs 1 --gradient_accumulation_steps 2 --output_name trial"
    recipe, left = moved("musubi", "clips", *flags.split(), model="nano")
    assert (recipe["model"], recipe["data"][0]["frames"]) == ({"family": "nano"}, [9])
    assert {"--dit", "--dataset_config"} <= set(re.findall(r"--\w+", left))
    assert len(metrics(train("recipe.toml", "cache.workers=0"))) == 2


def test_ai_toolkit():
    recipe, left = moved("ai-toolkit", "job.yaml")
    own = {"source": "clips", "frames": [9], "flip": True, "caption_dropout": 0.05, "trigger": "j4ne"}
    own |= {"upscale": False, "windows": "random", "weight": 0.25}
    others = {"source": "others", "frames": [1], "regularisation": True, "caption_dropout": 0, "resolution": [32, 32]}
    assert recipe == {
        "output": "out/jane",
        "model": {"family": "wan", "path": "someone/wan"},
        "data": [
            own | {"resolution": [32, 32]},
            own | {"resolution": [50, 50]},
            others | {"upscale": False, "windows": "head", "weight": 0.5},
        ],
        "train": {
            "steps": 200,
            "batch": 6,
            "micro_batch": 2,
            "optimizer": "adamw8bit",
            "learning_rate": 1e-4,
            "weight_decay": 1e-4,
            "epsilon": 1e-6,
            "warmup_steps": 0,
            "timesteps": "uniform",
            "shift": 1,
            "high_noise_share": 0.5,
            "ema": 0.99,
            "output_preservation": 1,
            "preservation_class": "woman",
            "fp8": True,
            "save_every": 50,
            "keep": 5,
        },
        "lora": {"rank": 16, "export": "comfyui", "export_dtype": "bfloat16"},
        "validation": {
            "prompts": ["[trigger] waves"],
            "every": 100,
            "frames": 5,
            "size": [32, 32],
            "steps": 4,
            "guidance": 7,
        },
    }
    for option in ("network.linear_alpha", "network.conv", "train.noise_offset", "datasets.shuffle_tokens"):
        assert option in left
    Path("job.json").write_text(json.dumps(yaml.safe_load(JOB)))
    assert moved("ai-toolkit", "python run.py job.json") == (recipe, left)


def test_diffusion_pipe(capsys):
    recipe, left = moved("diffusion-pipe", "deepspeed --num_gpus=4 train.py --deepspeed --config pipe.toml")
    assert recipe.pop("data") == [
        {"source": "clips", "repeats": 4, "buckets": True, "resolution": [32, 32], "frames": [9], "windows": "head"},
        {"source": "others", "buckets": True, "resolution": [64, 32], "frames": [1], "windows": "head"},
    ]
    assert recipe.pop("train") == {
        "epochs": 30,
        "save_every_epochs": 5,
        "keep": "all",
        "batch": 2 * 2 * (4 // 2),
        "micro_batch": 2,
        "optimizer": "adamw",
        "learning_rate": 2e-5,
        "betas": [0.9, 0.99],
        "epsilon": 1e-6,
        "warmup_steps": 0,
        "caption_dropout": 0,
        "timesteps": "lognorm",
        "shift": 1,
        "min_sigma": 0.875,
        "sigma_limits": "truncate",
        "fp8": True,
        "checkpointing": "offload",
    }
    assert (recipe["model"]["trains"], recipe["lora"]) == ("high", {"rank": 8, "alpha": 8, "export": "comfyui"})
    assert all(option in left for option in ("pseudo_huber_c", "mask_path", "monitoring.wandb_api_key"))
    said = capsys.readouterr().err
    assert "pseudo_huber_c" in said
    assert "--nproc-per-node 4" in said
    assert "hunter2" not in said + left


def test_a_folder_stands_in_for_a_missing_dataset_file():
    Path("lost.toml").write_text(PIPE.replace("folders.toml", "gone.toml"))
    with pytest.raises(InputError, match=r"gone\.toml, which is not found; .* name a folder"):
        moved("diffusion-pipe", "lost.toml")
    assert moved("diffusion-pipe", "clips", "lost.toml")[0]["data"][0]["source"] == "clips"


def test_data_on_another_machine_is_a_warning(capsys):
    Path("far.yaml").write_text(JOB.replace("folder_path: clips", r"folder_path: 'E:\data\jane'"))
    assert moved("ai-toolkit", "far.yaml")[0]["data"][0]["source"] == "E:/data/jane"
    assert "written all the same" in capsys.readouterr().err
    assert [each["source"] for each in moved("ai-toolkit", "clips", "far.yaml")[0]["data"]][1:] == ["clips", "others"]


@pytest.mark.parametrize(
    ("trainer", "arguments", "message"),
    [
        ("musubi", f"{WAN} --network_dim big", "--network_dim is 'big', but it should be a number"),
        ("musubi", f"{WAN} --learning_rate", "--learning_rate has no value"),
        ("musubi", f"{WAN} --dit my models/a.pt", "in quotes if it has spaces"),
        ("musubi", f"{WAN} --task t2v-14B-FC", "Fun-Control"),
        ("musubi", "wan_train_network.py --seed 1", "no --dataset_config"),
        ("musubi", "qwen_image_train_network.py --dataset_config dataset.toml", "choose one with --model"),
        ("musubi", "absent.toml", "absent.toml does not exist"),
        ("musubi", "job.yaml", "--from ai-toolkit"),
        ("ai-toolkit", "clips", "No config is given"),
        ("diffusion-pipe", "clips pipe.toml", "several folders"),
        (None, "pipe.toml", "kinoloom init pipe.toml --from diffusion-pipe"),
    ],
)
def test_a_mistake_is_named(trainer, arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        moved(trainer, *arguments.split())


@pytest.mark.parametrize("text", ["job: [", "job: &a [*a]", 'job: "D:\\data"', "job: !!python/name:os.getcwd"])
def test_bad_yaml_is_named(text):
    Path("bad.yaml").write_text(text)
    with pytest.raises(InputError, match=r"bad\.yaml is not valid YAML"):
        moved("ai-toolkit", "bad.yaml")


@pytest.mark.parametrize(
    ("name", "text", "command"),
    [
        ("a.yaml", JOB, "a.yaml --from ai-toolkit"),
        ("a.toml", PIPE, "a.toml --from diffusion-pipe"),
        ("a.toml", 'network_module = "networks.lora_wan"', "a.toml --from musubi"),
        ("a.sh", f"accelerate launch {WAN}", "a.sh --from musubi"),
        ("a.toml", DATASET, "a.toml"),
    ],
    ids=range(5),
)
def test_their_config_given_to_train_points_to_init(name, text, command):
    Path(name).write_text(text)
    with pytest.raises(InputError, match=re.escape(f"`kinoloom init {command}`")):
        train(name)


@pytest.mark.parametrize(
    ("model", "weights", "tasks"),
    [("wan2.2", "Wan2.2-T2V-A14B", {"t2v": 1}), ("Wan22_I2V", "Wan2.2-I2V-A14B", {"i2v": 1})],
)
def test_a_release_and_a_trigger(model, weights, tasks):
    recipe = load_recipe(init("clips", model=model, trigger="j4ne", force=True))
    assert (recipe.model.family, recipe.model.path) == ("wan", f"Wan-AI/{weights}-Diffusers")
    assert (recipe.data[0].trigger, recipe.data[0].tasks) == ("j4ne", tasks)
    assert [prompt[:6] for prompt in recipe.validation.prompts] == ["j4ne, "] * 3 * ("t2v" in tasks)
