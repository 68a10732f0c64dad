"""Both pages in Chromium, opened as files."""

from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from kinoloom.app.commands.common import open_corpus
from kinoloom.app.commands.report import write_report
from kinoloom.app.commands.scan import scan
from kinoloom.data.corpus.corpus import Corpus
from kinoloom.data.corpus.source import Source
from kinoloom.data.index.table import Index
from kinoloom.io.media import write_video
from kinoloom.tools.report.previews import choose
from kinoloom.tools.report.scan import write_scan_report
from tests.support import frames_of
from tests.tools.report.folders import MARKUP, ODD_NAME, write_run

pytestmark = pytest.mark.browser


@pytest.fixture(scope="module")
def pages(recipe, tmp_path_factory):
    """The runs are moved once their pages are written."""
    folder = tmp_path_factory.mktemp("pages")
    first, second = (write_run(folder / "before" / name, recipe) for name in ("walk", "a_long_name_" * 5))
    write_report(first.folder)
    write_report(first.folder, second.folder, out=folder / "before/both.html")
    moved = (folder / "before").rename(folder / "after")
    scan(recipe, report=folder / "scan.html")
    return {"run": moved / "walk/report.html", "comparison": moved / "both.html", "scan": folder / "scan.html"}


def wait_for_all(page, videos, condition):
    page.wait_for_function(f"[...document.querySelectorAll('{videos}')].every(video => {condition})", timeout=20_000)


@pytest.mark.parametrize("name", ["run", "comparison", "scan"])
def test_videos_play_markup_stays_text_and_a_phone_needs_no_scrolling_sideways(visit, pages, name):
    page = visit(pages[name], alone=name == "scan")
    for player in page.locator(".player").all():
        player.locator("video").first.scroll_into_view_if_needed()
        video = player.locator("video").first.element_handle()
        page.wait_for_function("video => video.currentTime > 0 && !video.paused", arg=video, timeout=20_000)
        assert video.evaluate("video => [video.videoWidth <= 64, video.clientWidth >= 100]") == [True, True]
    assert page.locator("video").count() >= 10
    assert MARKUP in page.locator(".prompt").all_text_contents()
    assert page.locator("img[src=x], .prompt *").count() == 0
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_a_grid_plays_in_step_loops_and_can_be_scrubbed(visit, pages):
    page = visit(pages["run"])
    page.locator("#samples table").scroll_into_view_if_needed()
    wait_for_all(page, "#samples video", "video.played.length")
    # Send one to its end early, and see where each is when that one is next started.
    times = page.evaluate("""() => new Promise(done => {
        const videos = [...document.querySelectorAll('#samples video')];
        if (!videos[0].paused) videos[0].currentTime = videos[0].duration;
        videos[0].play = () => {
            delete videos[0].play;
            done(videos.map(video => video.currentTime));
            return videos[0].play();
        };
    })""")
    assert times == [0] * 6
    page.locator("#samples").get_by_label("Time").fill("0.5")
    wait_for_all(page, "#samples video", "video.paused && Math.abs(video.currentTime - 4.5 / 24) < 0.001")
    page.locator("#samples").get_by_role("button", name="Play").click()
    wait_for_all(page, "#samples video", "!video.paused")


def test_a_chart_reads_out_the_step_under_the_pointer(visit, pages):
    chart = visit(pages["run"]).locator(".chart", has_text="by noise level")
    chart.locator("svg").hover(position={"x": 5, "y": 5})
    expect(chart.locator("output")).to_have_text("step 100")
    expect(chart.locator(".legend b")).to_have_text(["1", "0.167"])


def test_search_filters_clips_and_previews(visit, pages):
    page = visit(pages["scan"], alone=True)
    names, previews = page.locator(".list code"), page.locator("article:visible")
    expect(names).to_have_count(6)
    page.get_by_label("Search").fill("猫 BOLD")
    expect(names).to_have_text([f"{ODD_NAME}.mp4"])
    expect(previews).to_have_count(2)
    page.get_by_label("Search").fill("")
    page.get_by_label("Status").select_option("rejected")
    expect(names).to_have_text(["empty.mp4", "short.mp4"])
    expect(previews).to_have_count(0)


def test_a_large_source_is_searched_whole_but_drawn_a_page_at_a_time(visit, recipe, tmp_path):
    (source,) = open_corpus(recipe).sources
    clip = source.index[1]
    index = Index.write(tmp_path / "index.arrow", (replace(clip, id=f"take-{number}.mp4") for number in range(3000)))
    corpus = Corpus([[Source(source.settings, index, source.geometry)]])
    write_scan_report(corpus, choose(corpus, 2, windows=True), tmp_path / "scan.html")
    page = visit(tmp_path / "scan.html", alone=True)
    expect(page.locator(".list code")).to_have_count(100)
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".list code")).to_have_count(200)
    page.get_by_label("Search").fill("take-2999")
    expect(page.get_by_role("status")).to_have_text("1 of 3,000")


def test_a_preview_with_sound_can_be_listened_to_one_at_a_time(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for name in "abc":
        tone = None if name == "c" else np.sin(np.arange(8000) / 3)[None] / 2
        write_video(tmp_path / f"clips/{name}.mp4", frames_of(ord(name), 24), 24, audio=tone, audio_rate=8000)
        (tmp_path / f"clips/{name}.txt").write_text(name)
    scan(tmp_path / "clips", report=tmp_path / "scan.html")
    page = visit(tmp_path / "scan.html", alone=True)
    page.locator("video").first.scroll_into_view_if_needed()
    buttons = page.locator("button.listen")
    expect(buttons).to_have_text(["Listen", "Listen"], timeout=20_000)
    for number, labels in ((0, ["Mute", "Listen"]), (1, ["Listen", "Mute"]), (1, ["Listen", "Listen"])):
        buttons.nth(number).click()
        expect(buttons).to_have_text(labels)
        muted = page.eval_on_selector_all("video", "videos => videos.map(video => video.muted)")
        assert muted == [*(label == "Listen" for label in labels), True]
