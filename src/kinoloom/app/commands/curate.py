"""`kinoloom curate`: from raw footage to a manifest that a recipe trains from."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from kinoloom.app.commands.common import name_of, open_corpus
from kinoloom.app.commands.curate_stages import caption_stages, control_stages, score_stages
from kinoloom.app.recipe import RecipeLike
from kinoloom.app.results import CurateResult
from kinoloom.core.errors import InputError
from kinoloom.core.parts import JobPart
from kinoloom.core.settings import is_url
from kinoloom.io.console import count
from kinoloom.tools.curation.captioning.questions import Length
from kinoloom.tools.curation.captioning.stage import CAPTIONER
from kinoloom.tools.curation.decisions import Decisions
from kinoloom.tools.curation.footage import footage_rows
from kinoloom.tools.curation.measuring import chunks_of
from kinoloom.tools.curation.pipeline import Curation
from kinoloom.tools.curation.rows import MANIFEST, Row
from kinoloom.tools.curation.shots import CutOptions
from kinoloom.tools.report.review import REVIEW, write_review


def curate(
    source: RecipeLike,
    *,
    out: str | Path,
    no_cut: bool = False,
    min_seconds: float = 2,
    max_seconds: float | None = None,
    captioner: str = CAPTIONER,
    served_model: str | None = None,
    concurrency: int | None = None,
    instruction: str | None = None,
    trigger: str | None = None,
    length: Sequence[Length] = (),
    caption_frames: int | None = None,
    overlaid_text: bool = False,
    siglip: str | Path | None = None,
    depth: bool = False,
    depth_model: str | None = None,
    mask: Sequence[str] = (),
    detector: str | None = None,
    tracker: str | None = None,
    part: str | None = None,
) -> CurateResult:
    """Cut footage into shots, score them, find copies, caption them, and write a manifest to train from.

    Args:
        source: A source of videos, or a recipe.
        out: The folder for clips.jsonl. Curating into it again does only what is new.
        no_cut: Keep each file as one clip, as for a folder of ready clips.
        min_seconds: Reject shorter shots.
        max_seconds: Divide longer shots into equal parts. By default 10, or twice --min-seconds if that is more.
        captioner: A vision-language model's folder or Hub id, the URL of an OpenAI-compatible server, or none.
            A server's key is read from OPENAI_API_KEY.
        served_model: The server's name for its model, if it has several.
        concurrency: How many requests the server is sent at once. By default 4.
        instruction: What the captioner is asked, in place of a plain description.
        trigger: A word for the subject, which is put before each of the model's captions that lacks it.
        length: Of the captions; by default medium. Repeat it for several, which become caption styles.
        caption_frames: The most frames of a clip that the captioner sees. By default 8.
        overlaid_text: Score the share of the picture under subtitles and logos. It needs the curate extra.
        siglip: A SigLIP model, as a folder or a Hub id, to score the agreement of picture and caption.
        depth: Write a depth control for each clip.
        depth_model: Its model, as a folder or a Hub id. By default Depth Anything V2 Small.
        mask: Track what a phrase such as "a dog" names, and write a loss mask and a seg control. It may be repeated.
        detector: The zero-shot detector that finds those objects. By default OWL-ViT.
        tracker: The SAM 2 model that follows them. By default the smallest of 2.1.
        part: I/N, to do one of N shares as a job of its own. The last job to finish writes the manifest.
    """
    job, folder = JobPart.parse(part), Path(out)
    if no_cut and max_seconds is not None:
        raise InputError("--max-seconds divides shots, and --no-cut keeps files whole; leave out one of them.")
    options = CutOptions(not no_cut, min_seconds, max(10, 2 * min_seconds) if max_seconds is None else max_seconds)
    stages = [
        *caption_stages(str(captioner), served_model, concurrency, instruction, trigger, length, caption_frames),
        *score_stages(overlaid_text, siglip),
        *control_stages(folder, depth, depth_model, mask, detector, tracker),
    ]
    curation = Curation(folder, stages, options)

    sources = open_corpus(source).sources
    _check_apart(folder, [each.settings.source for each in sources])
    footage = list(footage_rows((clip for each in sources for clip in each.index), folder))
    if not footage:
        raise InputError(f"{name_of(source)} holds no video or image; check the path.")
    if job.count > 1 and (waiting := curation.do_part(footage, job)):
        return _result([], None, curation, waiting)
    rows = curation.rows(footage)
    decisions = Decisions(folder, curation.store)  # read again, as the user may have made more while the stages ran
    rows = decisions.apply(rows)
    manifest = decisions.replace_manifest(rows)
    chunks = [chunk for row in footage if not row.rejected for chunk in chunks_of(row)]
    write_review(folder / REVIEW, name_of(source), rows, chunks, curation.store, decisions.made, curation.failures)
    return _result(rows, manifest, curation)


def _check_apart(folder: Path, sources: Sequence[str]) -> None:
    """Refuse an output folder whose files would replace a source, or be taken for footage by the next run."""
    if folder.is_file():
        raise InputError(f"{folder} is a file; give --out a folder.")
    for source in (Path(each).resolve() for each in sources if not is_url(each)):
        if folder.resolve().is_relative_to(source):
            raise InputError(f"{folder} is inside the source, which is never written to; give --out another folder.")
        if source == (folder / MANIFEST).resolve():
            raise InputError(f"{source} is the source, and would be replaced; give --out another folder.")


def _result(rows: Sequence[Row], manifest: Path | None, curation: Curation, waiting: int = 0) -> CurateResult:
    kept = [row for row in rows if not row.rejected]
    return {
        "manifest": str(manifest) if manifest else None,
        "parts_left": waiting,
        "kept": len(kept),
        "kept_seconds": float(sum(row.seconds for row in kept)),
        "rejected": dict(Counter(row.rejected for row in rows if row.rejected).most_common()),
        "failures": curation.failures,
    }


def show(result: CurateResult) -> str:
    if result["parts_left"]:
        return f"This part is done. The last of the {count(result['parts_left'], 'other')} will write the manifest."
    lines = [f"Kept {count(result['kept'], 'clip')}, {result['kept_seconds']:,.1f} s in all."]
    lines += [f"Rejected {number:,}: {reason}" for reason, number in result["rejected"].items()]
    failed = Counter((each["stage"], each["fault"]) for each in result["failures"])
    lines += [f"No {stage} for {count(number, 'clip')}: {fault}" for (stage, fault), number in failed.items()]
    manifest = Path(result["manifest"] or "")
    return "\n".join([*lines, f"Wrote {manifest}. Open {manifest.with_name(REVIEW)} to review it."])
