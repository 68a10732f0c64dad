"""The recorded recipes: every family, task, window mode and control effect. `project.py` makes what they name."""

_TASKS = ("t2v", "i2v", "key_frames_to_v", "multi_imgs_to_v", "v2v", "tiv2v", "control", "extend")
_WINDOWS = {
    "head": {},
    "chunk": {"frames": [5, 9], "repeats": 2},
    "slide": {"window_stride": 3},
    "uniform": {"window_count": 3},
    "full": {"frames": [21]},
    "random": {"frame_stride": 2},
    "caption": {"min_window_seconds": 0.25},
    "caption_head": {"offset_frames": [1, 4]},
    "caption_whole": {"min_window_seconds": 0.25},
    "section": {"section_frames": 20},
    "section_strided": {"section_frames": 20, "fps_limits": [4, 30]},
    "section_whole": {"section_frames": 20, "min_window_seconds": 0.25},
}
_DROPOUT = {"caption_dropout": 0.3, "condition_dropout": {"frames": 0.3, "reference": 0.3, "aligned": 0.3}}


def _rows(*tasks, **keys):
    return {"source": "rows/rows.jsonl", "tasks": dict.fromkeys(tasks, 1), **keys}


def _controls(*names, **options):
    return {"source": "objects.tar", "tasks": {"control": 1}, "controls": names, "control": options}


def _model(family, folder, *tasks, data=None, **keys):
    return {"model": {"family": family, "path": f"models/{folder}", **keys}, "data": [data or _rows(*tasks)]}


MODELS = {
    "nano": {
        "data": [_rows(*reversed(_TASKS), held_out=0.4, controls=["depth"])],
        "train": {"ema": 0.9},
        "lora": {"rank": 1, "dropout": 0.2},
        "eval": {"window_count": 1, "sigmas": [0.5]},
    },
    "wan-2.1-t2v": _model("wan", "wan-2.1-t2v", "t2v"),
    "wan-2.1-i2v": _model("wan", "wan-2.1-i2v", "i2v"),
    "wan-2.1-flf2v": _model("wan", "wan-2.1-flf2v", "key_frames_to_v"),
    "wan-2.2-both-experts": _model("wan", "wan-2.2-t2v", "t2v"),
    "wan-2.2-low-expert": _model("wan", "wan-2.2-i2v", "i2v", "key_frames_to_v", trains="low", load_other_expert=False),
    "wan-2.2-5b": _model("wan", "wan-2.2-5b", "t2v", "i2v"),
    "hunyuan15": _model("hunyuan15", "hunyuan15", "t2v", "i2v"),
    "omniweaving": _model(
        "omniweaving", "omniweaving", *_TASKS[:6], templates="own", deepstack="aligned", deepstack_layers=[1, 3]
    ),
    "kandinsky5": _model("kandinsky5", "kandinsky5-video", *_TASKS[:3]),
    "kandinsky5-image": _model("kandinsky5", "kandinsky5-image", data=_rows("t2v", frames=[1])),
    "cosmos": _model("cosmos", "cosmos", "t2v", "i2v", "control", "extend", trains="both"),
}
"""The runs that the tests also resume, and so keep whole checkpoints."""

CASES = {
    **MODELS,
    "wan-tiled-in-bfloat16": _model("wan", "wan-2.2-t2v", "t2v", trains="high", expert_boundary=0.5, vae_tile=64)
    | {"cache": {"dtype": "bfloat16"}},
    "hunyuan15-tiled": _model("hunyuan15", "hunyuan15", "t2v", vae_tile=64),
    "cosmos-rig": _model("cosmos", "cosmos", data={"source": "rig", "rig": "robot"}, camera_count=3),
    **{f"task-{task}": {"data": [_rows(task)], "train": _DROPOUT} for task in _TASKS},
    **{
        f"windows-{mode}": {"data": [{"source": "windows", "windows": mode, **keys}]} for mode, keys in _WINDOWS.items()
    },
    "effects-drawn": {"data": [_controls("edge", "blur", active=[2, 1], image_context=True)]},
    "effects-preset": {"data": [_controls("edge", "blur", edge="high", blur="medium")]},
    "effects-objects": {"data": [_controls("seg", "inpaint", "edge", seg="rle", edge=[10, 90], mask_probability=0.5)]},
    "context-frame": {
        "data": [_controls("edge", image_context=True) | {"source": "windows", "windows": "caption_head"}]
    },
    "captions": {
        "data": [
            {"source": "windows", "caption_styles": {"long": 1, "short": 3}, "trigger": "ohwx", "weight": 2},
            {"source": "rig/videos/hand_left", "default_caption": "a hand", "fps": 12.5, "fit": "pad"},
        ]
    },
    "rig": {
        "data": [
            {"source": "rig", "rig": "robot", "cameras": ["hand_right", "head_color"], "view_prefixes": True},
            {
                "source": "rig",
                "rig": [{"name": "hand_left", "id": 4, "prefix": "Left."}, {"name": "hand_right", "id": 2}],
                "caption_camera": "hand_left",
                "tasks": {"i2v": 1},
            },
        ]
    },
    "settings": {
        "seed": 7,
        "data": [
            _rows("key_frames_to_v", "extend", frames=[13], key_frame_indices=[0, 2], context_frames=9)
            | {"buckets": False, "upscale": False, "fit": "stretch", "fps": "source", "retries": 1}
        ],
        "train": {"timesteps": "lognorm", "schedule": "cosine", "decay_steps": 9, "exclude": [{"clip": "1.mp4"}]},
        "lora": {"rank": 2, "alpha": 4},
    },
    "defaults": {"model": {"family": "nano"}, "data": [{"source": "windows", "resolution": None, "frames": None}]},
}
