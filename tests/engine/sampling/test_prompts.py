"""Prompt files, and the trigger in prompts."""

import json

import pytest

from kinoloom.core.errors import InputError
from kinoloom.engine.sampling.prompts import note_triggers, read_prompts, with_trigger
from kinoloom.engine.sampling.settings import SampleRequest

LINE = "A cat walks. --w 640 --H 480 --f 25 --d 1 --s 20 --l 5 --g 6.0 --fs 14.5 --n low-res, blur --i in/a b.png"
KEYS = {"width": 640, "height": 480, "frame_count": 25, "seed": 1, "sample_steps": 20, "cfg_scale": 5}
KEYS |= {"discrete_flow_shift": 14.5, "negative_prompt": "low-res, blur", "image_path": "in/a b.png"}
SHARED = "".join(f"{key} = {json.dumps(value)}\n" for key, value in KEYS.items())


def read(folder, text, name="prompts.txt"):
    (folder / name).write_bytes(text.encode())
    return read_prompts(str(folder / name))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"# a comment\n\n{LINE}\n"),
        ("a.txt", "\ufeff" + LINE.replace(" --w ", "\t--w=") + " \r\n"),
        ("a.json", json.dumps([LINE])),
        ("a.json", json.dumps([{"prompt": "A cat walks.", **KEYS}])),
        ("a.toml", f'[prompt]\n{SHARED}[[prompt.subset]]\nprompt = "A cat walks."\n'),
    ],
    ids=range(5),
)
def test_each_of_musubis_forms_gives_the_same_request(tmp_path, name, text):
    own = {"width": 640, "height": 480, "frames": 25, "seed": 1, "steps": 20, "guidance": 5, "shift": 14.5}
    more = {"prompt": "A cat walks.", "negative_prompt": "low-res, blur", "image": str(tmp_path / "in/a b.png")}
    assert [each.non_default() for each in read(tmp_path, text, name)] == [own | more]


def test_other_dashes_are_text_and_a_flag_of_no_use_is_named(tmp_path, capsys):
    dashes, ends = read(tmp_path, "a cat -- big --wide --f-stop\nit turns --i a.png --ei b.png --of x\n")
    assert dashes.non_default() == {"prompt": "a cat -- big --wide --f-stop"}
    assert (ends.image, ends.key_frames) == (None, (str(tmp_path / "a.png"), str(tmp_path / "b.png")))
    assert "line 2: Kinoloom has no use for --of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text", "fault"),
    [
        ("a.txt", "\na --w wide", "line 2: --w is 'wide'; give a whole number"),
        ("a.txt", "a --l 4,5", "line 1: --l is '4,5'"),
        ("a.txt", "a --s 0", "line 1.*steps"),
        ("a.txt", "a --ei b.png", "no first one"),
        ("a.txt", "# only this", "is empty"),
        ("a.json", '{"prompt": "a"}', "does not list prompts"),
        ("a.json", '[{"width": 64}]', "prompt 1 has no `prompt`"),
        ("a.toml", "[prompt", "not valid TOML"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, name, text, fault):
    with pytest.raises(InputError, match=f"(?s){fault}"):
        read(tmp_path, text, name)


def test_the_trigger_takes_its_place_and_only_a_prompt_without_it_gets_a_note(capsys):
    request = SampleRequest(prompt="[trigger] waves", view_prompts={"left": "behind [trigger]"})
    assert with_trigger(request, ["ohwx"]).explicit() == {
        "prompt": "ohwx waves",
        "view_prompts": {"left": "behind ohwx"},
    }
    note_triggers([request, SampleRequest(prompt="a photo of ohwx")], ["ohwx"])
    note_triggers([SampleRequest(prompt="a cat")], [])
    assert not capsys.readouterr().err
    note_triggers([SampleRequest(prompt="ohwxy")], ["ohwx"])
    assert "is not in 1 prompt" in capsys.readouterr().err
    note_triggers([request], [])
    assert "no source sets `trigger`" in capsys.readouterr().err
