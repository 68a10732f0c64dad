"""Prompt templates, from TOML and from another project's Python."""

import tomllib

import pytest
import tomli_w

from kinoloom.families.omniweaving.templates import MODES, OWN, read_templates
from tests.data.formats.files import write
from tests.fuzz.mutation import changed, damaged
from tests.fuzz.test_recipes import BOMBS, toml

pytestmark = pytest.mark.filterwarnings("ignore:invalid .*(escape sequence|literal)")

TURNS = {f"system_prompt_{n}": {"content": [{"type": "text", "text": f"mode {n}"}]} for n in range(1, 7)}
LABELS = "\ndef prepare_input(text): return [{'text': 'one'}, {'text': 'two'}, {'text': text}]\n"


def python(turns):
    return ("\n".join(f"{name} = {value!r}" for name, value in turns.items()) + LABELS).encode()


def test_templates_in_python(fuzz, tmp_path):
    def case(chance):
        if chance.random() < 0.5:
            read_templates(write(tmp_path / "a.py", damaged(python(TURNS), chance)))
            return
        turns = changed(TURNS, chance)
        found = read_templates(write(tmp_path / "a.py", python(turns)))
        assert [getattr(found, mode) for mode in MODES] == [turns[name]["content"][0]["text"] for name in TURNS]

    fuzz(case, 150)


def test_templates_in_toml(fuzz, tmp_path):
    own = tomllib.loads(OWN.read_text())

    def case(chance):
        if chance.random() < 0.5:
            read_templates(write(tmp_path / "a.toml", damaged(tomli_w.dumps(own).encode(), chance)))
            return
        written = changed(own, chance, MODES)
        text = "\n".join(f"{key} = {toml(each)}" for key, each in written.items())
        assert read_templates(write(tmp_path / "a.toml", text)).to_dict().items() >= written.items()

    fuzz(case, 150)


PYTHON_BOMBS = {
    "brackets": "a = " + "[" * 100_000,
    "signs": "a = " + "-" * 100_000 + "1",
    "sums": "a = " + "1+" * 100_000 + "1",
    "attributes": "a" + ".a" * 900 + " = 1",
    "long separator": f"system_prompt_1 = {'a' * 100_000!r}.join({[''] * 20_000})",
}


@pytest.mark.parametrize(
    ("name", "text"),
    [*(("a.py", t) for t in PYTHON_BOMBS.values()), *(("a.toml", t) for t in BOMBS.values())],
    ids=[*PYTHON_BOMBS, *BOMBS],
)
def test_bombs(refusal, tmp_path, name, text):
    assert name in refusal(read_templates, write(tmp_path / name, text))
