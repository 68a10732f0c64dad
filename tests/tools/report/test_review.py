"""The review page in Chromium, opened as a file."""

import json
import shutil
import time
from dataclasses import replace
from fractions import Fraction

import pytest
from playwright.sync_api import expect

from kinoloom import curate
from kinoloom.data.index.clip import Caption
from kinoloom.io.media import write_image
from kinoloom.io.media.sweep import open_sweep
from kinoloom.tools.curation import measuring
from kinoloom.tools.curation.previews import previewed
from kinoloom.tools.curation.store import Store
from kinoloom.tools.report.review import write_review
from tests.tools.curation.servers import COLOURS
from tests.tools.curation.stages import manifest_in, row_of, wall, write_walls
from tests.tools.report.folders import MARKUP

pytestmark = pytest.mark.browser

_WATCH = """video => new Promise((done) => {
  const seen = [];
  const look = (now, { mediaTime }) => {
    if (video.style.opacity !== "0") seen.push([video.currentSrc.split("#")[0], mediaTime]);
    seen.length === 60 ? done(seen) : video.requestVideoFrameCallback(look);
  };
  video.requestVideoFrameCallback(look);
})"""


@pytest.fixture(scope="module")
def curated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("curated")
    write_walls(folder / "source/a #1.mp4", *COLOURS)
    write_walls(folder / "source/short.mp4", "blue", seconds=1).with_suffix(".txt").write_text(MARKUP, "utf-8")
    write_walls(folder / "source/small.mp4", "red", seconds=3).with_suffix(".txt").write_text("Red.")
    write_image(folder / "source/still.png", wall("green", seed=7)[0])
    (folder / "source/broken.mp4").write_bytes(b"no video")
    curate(folder / "source", out=folder / "out", captioner="none")
    return folder


def cards(page):
    return page.locator("#clips article")


def names(page):
    return cards(page).locator("code").all_text_contents()


def test_every_row_shows_with_its_reason_and_text_stays_text(curated, visit):
    page, rows = visit(curated / "out/review.html"), manifest_in(curated / "out")
    expect(cards(page).locator("code")).to_have_text([row["id"] for row in rows])
    assert cards(page).locator(".why .tag").all_text_contents() == [row["rejected"] or "" for row in rows]
    expect(cards(page).filter(has_text="short.mp4").locator("textarea")).to_have_value(MARKUP)
    expect(cards(page).filter(has_text="broken.mp4").get_by_role("button")).to_have_count(0)

    (copy,) = (row for row in rows if row["rejected"] == "duplicate")
    assert page.locator("#copies code").all_text_contents() == [copy["duplicate_of"], copy["id"]]
    page.locator(".spans i").nth(1).click()
    expect(page.locator("article:focus code")).to_have_text("a #1.mp4@3-6")
    assert len(names(page)) == 3

    page.get_by_label("Video", exact=True).select_option("")
    still = cards(page).filter(has_text="still.png").locator("video")
    still.scroll_into_view_if_needed()
    expect(still).to_have_js_property("videoWidth", 64)
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_decisions_are_saved_as_a_file_that_later_runs_obey(curated, visit, tmp_path):
    out = shutil.copytree(curated, tmp_path / "moved") / "out"

    def save_and_curate(page):
        with page.expect_download() as download:
            page.get_by_role("button", name="Save decisions").click()
        download.value.save_as(out / download.value.suggested_filename)
        curate(out.parent / "source", out=out, captioner="none")
        page.reload()
        return {row["id"]: (row["caption"], row["rejected"]) for row in manifest_in(out)}

    page = visit(out / "review.html")
    page.on("dialog", lambda dialog: dialog.accept())
    cards(page).filter(has_text="@3-6").get_by_role("button", name="Reject").click()
    cards(page).filter(has_text="short.mp4").get_by_role("button", name="Restore").click()
    cards(page).filter(has_text="@6-9").locator("textarea").fill('A "blue" 墙.')
    page.reload()
    expect(page.locator(".tile strong").last).to_have_text("3")
    first = save_and_curate(page)
    assert first["a #1.mp4@3-6"] == ("", "by hand")
    assert (first["a #1.mp4@6-9"], first["short.mp4"]) == (('A "blue" 墙.', None), (MARKUP, None))

    expect(page.locator(".tile strong").last).to_have_text("0")
    cards(page).filter(has_text="@3-6").get_by_role("button", name="Restore").click()
    assert save_and_curate(page) == first | {"a #1.mp4@3-6": ("", None)}


@pytest.mark.slow
def test_no_decision_is_lost_in_a_hundred_reloads(curated, visit):
    page = visit(curated / "out/review.html")
    page.on("dialog", lambda dialog: dialog.accept())
    caption = cards(page).filter(has_text="@6-9").locator("textarea")
    for take in range(100):
        caption.fill(f"Take {take}.")
        page.reload()
        expect(caption).to_have_value(f"Take {take}.")


def test_the_page_works_where_storage_is_forbidden(curated, visit):
    page = visit(curated / "out/review.html")
    page.add_init_script("indexedDB.open = () => { throw new DOMException('denied', 'SecurityError'); }")
    page.reload()
    cards(page).filter(has_text="@3-6").get_by_role("button", name="Reject").click()
    expect(page.locator(".tile strong").last).to_have_text("1")


@pytest.mark.slow
def test_a_preview_plays_all_its_pieces_and_no_frame_of_a_neighbour(tmp_path, visit, monkeypatch):
    monkeypatch.setattr(measuring, "_CHUNK_FRAMES", 45)
    footage, store = row_of(write_walls(tmp_path / "a.mp4", *COLOURS)), Store(tmp_path / ".work")
    for piece in (pieces := measuring.chunks_of(footage)):
        with open_sweep(tmp_path / "a.mp4", "a") as sweep:
            assert len(list(previewed(sweep, piece, store))) == 90
    write_review(tmp_path / "review.html", "a", [replace(footage, start=Fraction(3), end=Fraction(6))], pieces, store)
    video = visit(tmp_path / "review.html").locator("video")
    video.scroll_into_view_if_needed()
    seen = video.evaluate(_WATCH)
    starts = {piece.key: float(piece.start) for piece in pieces}
    times = {round(starts[url[-36:-4]] + seconds, 1) for url, seconds in seen}
    assert 3 <= min(times) < 3.5 and 5.5 < max(times) < 6


@pytest.mark.slow
def test_five_thousand_rows_sort_filter_and_take_a_verdict_at_once(tmp_path, visit):
    first = row_of(write_walls(tmp_path / "a.mp4", "red", seconds=1))
    rows = [
        replace(first, source_id=f"{n // 100}.mp4", start=Fraction(n % 100 * 3), end=Fraction(n % 100 * 3 + 3))
        for n in range(5000)
    ]
    rows = [
        replace(row, captions=(Caption(f"Take {n:04d}."),), scores={"motion": n * 7 % 5000} if n else {})
        for n, row in enumerate(rows)
    ]
    write_review(tmp_path / "review.html", "many", rows, [], Store(tmp_path))
    began = time.monotonic()
    page = visit(tmp_path / "review.html", alone=True)
    expect(page.locator("#clips [role=status]")).to_have_text("5,000")
    assert page.evaluate("document.querySelectorAll('*').length") < 4000

    for order, top in {"-motion": ["4,999", "4,998"], "+motion": ["1", "2"]}.items():
        page.get_by_label("Order").select_option(order)
        assert cards(page).locator("dd").all_text_contents()[:2] == top
    page.get_by_label("Search").fill("take 4321")
    assert names(page) == ["43.mp4@63-66"]
    page.get_by_label("Search").fill("")
    page.get_by_text("Ranges").click()
    page.get_by_label("Most motion").fill("1000")
    expect(page.locator("#clips [role=status]")).to_have_text("1,000 of 5,000")
    for button, kept in (("Reject all of these", "4,000"), ("Undo", "5,000"), ("Reject all of these", "4,000")):
        page.get_by_role("button", name=button).click()
        expect(page.locator(".tile strong").first).to_have_text(kept)
    with page.expect_download() as download:
        page.get_by_role("button", name="Save decisions").click()
    assert len(json.loads(download.value.path().read_text())["decisions"]) == 1000
    assert time.monotonic() - began < 30
