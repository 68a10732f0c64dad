"""What the public functions return. Each is a plain dict, and is what the command's `--json` prints."""

from typing import Any, Literal, NotRequired, TypedDict

from kinoloom.engine.training.callbacks import LossSummary, SavedCheckpoint


class ScannedWindow(TypedDict):
    """One training window of a clip."""

    start: int
    """Its first frame."""
    frames: int
    width: int
    height: int


class ScannedSound(TypedDict):
    """The sound track of a clip."""

    path: str
    """The video, or the sound file that goes with it."""
    rate: int
    channels: int
    start: float
    end: float
    """With `start`, the seconds that it covers, counted from the video's first frame."""
    peak: float
    """Its largest sample, where full scale is 1."""
    clipped: float
    """The share of its samples that are at full scale."""
    flaws: list[Literal["silent", "clipped", "shorter than the picture", "unreadable"]]


class ScannedClip(TypedDict):
    """What became of one clip. The keys from `caption` on are present only if it is used."""

    id: str
    path: str
    status: Literal["used", "rejected"]
    reason: str | None
    """Why it is rejected, with the remedy."""
    not_for: dict[str, str]
    """The reason, for each of the recipe's tasks that the clip cannot serve."""
    fault: NotRequired[str]
    """If it is rejected, a few words that clips with the same fault share."""
    skew_seconds: NotRequired[float]
    """For a rig, how far its views are out of step."""
    view_seconds: NotRequired[dict[str, float]]
    """For a rig, each view's duration."""
    caption: NotRequired[str]
    width: NotRequired[int]
    height: NotRequired[int]
    frames: NotRequired[int]
    fps: NotRequired[float]
    held_out: NotRequired[bool]
    tasks: NotRequired[list[str]]
    """The tasks that it serves."""
    duplicate_of: NotRequired[str | None]
    """The id of an earlier clip with the same content."""
    sound: NotRequired[ScannedSound | None]
    """None for a video that has none. Absent for an image, and where the scan did not listen."""
    windows: NotRequired[list[ScannedWindow]]
    """Absent for a bare source, as only a recipe decides windows."""


class ScannedCuts(TypedDict):
    """A clip with cuts, dissolves or fades in it."""

    id: str
    seconds: list[float]
    """When each of them begins in its file."""
    windows: int
    """How many of its windows hold one, or may as their start is drawn anew each time. 0 with no recipe."""


class ScanResult(TypedDict):
    """The result of `scan`. With `full=False` it has only the summary."""

    clips: NotRequired[list[ScannedClip]]
    captions_without_clip: NotRequired[list[str]]
    """The paths of caption files that belong to no clip."""
    passed_over: NotRequired[dict[str, str]]
    """By path, why each other file or folder was not read."""
    not_unicode: NotRequired[dict[str, str]]
    """By path, the code page of each text that was not Unicode, and a part of it as read."""
    cuts: NotRequired[list[ScannedCuts]]
    """Only with `cuts=True`."""
    summary: str
    """The text that the command prints."""


class CacheCounts(TypedDict):
    """Numbers of cache entries."""

    latents: int
    """Windows."""
    text: int
    """Distinct prompts."""


class FillCacheResult(TypedDict):
    """The result of `fill_cache`."""

    encoded: CacheCounts
    reused: CacheCounts
    auxiliary: dict[Literal["encoded", "reused"], int]
    """Further entries, for conditions and caption dropout."""
    damaged: list[str]
    """Why each input that could not be read was not cached."""


class CacheEntry(TypedDict):
    """One file of a cache, and what it was first encoded from. A damaged one has only the first three keys."""

    key: str
    bytes: int
    encoder: str
    """The name of the encoder that made it, or "damaged"."""
    weights: NotRequired[str]
    """The fingerprint of that encoder's weights."""
    text: NotRequired[str]
    """The start of the prompt, if any."""
    file: NotRequired[str]
    """The clip's file name. It comes with `fps`, `size` and `frames`, which read like "24", "832x480" and "0-80"."""
    fps: NotRequired[str]
    size: NotRequired[str]
    frames: NotRequired[str]
    seconds: NotRequired[str]
    """In an entry of sound, in place of those three: its stretch of the file, like "0.00-3.71"."""


class ListCacheResult(TypedDict):
    """The result of `list_cache`."""

    folder: str
    entries: list[CacheEntry]


class VerifyCacheResult(TypedDict):
    """The result of `verify_cache`."""

    sound: int
    """How many entries are intact."""
    removed: list[str]
    """The keys of the damaged entries that were deleted."""


PruneCacheResult = TypedDict(
    "PruneCacheResult", {"removed": list[str], "bytes": int, "kept": int, "for": list[str], "dry_run": bool}
)
"""The result of `prune_cache`: the keys `removed` (or in a `dry_run` to be removed), their size in `bytes`, how many
entries are `kept`, and the outputs of the recipes that they are kept `for`."""


class CopyCacheResult(CacheCounts):
    """The result of `export_cache` and `import_cache`: how many files of each kind were copied."""

    left_out: list[str]
    """Each file that was not, with the reason."""


class PhaseMemory(TypedDict):
    """The forecast peak of one phase, on one rank."""

    gpu_bytes: int
    """0 without a GPU."""
    host_bytes: int
    """Without mapped pages, which the system may drop."""


class StepMemory(TypedDict):
    """The bytes of a training step's tensors at its peak."""

    weights: int
    optimizer: int
    """Optimizer state, with the EMA."""
    gradients: int
    activations: int


class ProposedSettings(TypedDict):
    """The fastest settings that fit the memory that `plan` was asked about."""

    overrides: list[str]
    """As `key=value`, ready to pass to `train`."""
    lossy: list[str]
    """The keys among them that change the results slightly."""
    peak_memory_bytes: int
    phases: dict[str, PhaseMemory]


class PlannedStage(TypedDict):
    """A stretch of a run's steps with one recipe and one set of clips."""

    first_step: int
    last_step: int
    amended: bool
    """Whether it begins with an amendment, rather than as `[[stages]]` plans."""
    changes: list[str]
    """How it differs from the stage before."""
    batch: int
    windows: int
    tokens: int
    """Those of its largest sample."""
    peak_memory_bytes: int | None
    """A step's tensors, or None for a stage that is over."""


class PlannedTime(TypedDict):
    """How long the rest of a run takes."""

    gpu: str | None
    """The GPU that this is an estimate for, or None if it was measured on this machine."""
    steps: int
    """The steps that remain."""
    cache_seconds: float
    """From an empty cache."""
    train_seconds: float
    validation_seconds: float
    """The network's passes for validation videos and the held-out loss."""


class MemoryPlan(TypedDict):
    """The result of `plan` without a step. `fits` and `proposal` are present if a memory size was given."""

    bucket: str
    """A description of the largest bucket, which the forecast is for."""
    tokens: int
    ranks: int
    precision: str
    peak_memory_bytes: int
    """The sum of `parts`."""
    parts: StepMemory
    vae_tile: int
    """The side of the VAE's tile, or 0 for none."""
    chosen: list[str]
    """What `train` would choose on that machine where `train.checkpointing` is "auto", as `key=value`."""
    phases: dict[str, PhaseMemory]
    """For `cache`, `train`, `validation`, `sample` and `export`, each in the stage to come where it needs most."""
    stages: list[PlannedStage]
    time: NotRequired[PlannedTime]
    """Only with `gpu` or `measure`."""
    memory: NotRequired[float]
    """The GPU's size in GiB, as given."""
    host_memory: NotRequired[float]
    fits: NotRequired[bool]
    """Whether the recipe fits as it is."""
    proposal: NotRequired[ProposedSettings | None]
    """None if no settings fit."""


class PlannedSample(TypedDict):
    """One sample of a step's global batch."""

    slot: int
    """Its index in the batch."""
    id: str
    path: str
    start: int
    """Its first frame in the clip."""
    frames: int
    width: int
    height: int
    fps: float
    caption: str
    conditions: list[str]
    """The names of its condition inputs."""
    sigma: float
    """Its noise level, where 1 is pure noise."""
    substitute: bool
    """Whether it replaced a damaged clip."""
    loss: float | None
    """What the run logged for it, if the run has trained this step."""


class StepPlan(TypedDict):
    """The result of `plan` for a step."""

    step: int
    task: str
    samples: list[PlannedSample]


class CheckOutcome(TypedDict):
    """One check of `check`, and the time and peak memory that it took."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    """What was found, and after a failure what to do."""
    figures: dict[str, float]
    """The numbers that it measured."""
    seconds: float
    host_bytes: int
    gpu_bytes: int


class CheckResult(TypedDict):
    """The result of `check`."""

    passed: bool
    """Whether no check failed."""
    checks: list[CheckOutcome]
    versions: dict[str, str]
    """Of Python and the main packages."""
    machine: str
    recipe: dict[str, dict[str, Any]]
    """The keys set in the recipe's main tables, without paths or credentials."""


class EvalLoss(LossSummary):
    """The loss of one checkpoint at one LoRA strength."""

    strength: float
    low: float | None
    """With `high`, the 95% interval over clips. None for a single clip."""
    high: float | None
    clips: int


class EvalVideo(TypedDict):
    """One generated video of a sweep. Its files are relative to the result's `folder`."""

    name: str
    file: str
    item: str
    prompt: str
    task: str
    inputs: list[dict[Literal["name", "file"], str]]
    settings: dict[str, Any]
    """Its place in the sweep: step, seed, guidance and so on."""
    scores: dict[str, float]


class ScoreInterval(TypedDict):
    """A score's mean over `count` items, and its 95% interval. A single item has no interval."""

    mean: float
    low: float | None
    high: float | None
    count: int


class EvalGroup(TypedDict):
    """The scores of the videos whose settings differ only in the seed."""

    settings: dict[str, Any]
    scores: dict[str, ScoreInterval]


class EvalResult(TypedDict):
    """The result of `evaluate`: the content of `results.json`, and the `folder` that holds it."""

    format: int
    """The version of the file's layout."""
    title: str
    held_out: bool
    """Whether the items were held out from training."""
    ema: bool
    losses: list[EvalLoss]
    left_out: list[str]
    """Each item that could not be used, with the reason."""
    cells: list[EvalVideo]
    groups: list[EvalGroup]
    folder: str


class ExportResult(TypedDict):
    """The result of `export_weights`. `compared`, `difference` and `tolerance` are None unless it was `checked`."""

    paths: list[str]
    kind: Literal["lora", "weights"]
    format: str
    dtype: str
    step: int
    checked: bool
    """Whether the files were read back and compared with the run."""
    compared: Literal["updates", "tensors", "predictions"] | None
    difference: float | None
    """The largest relative difference found."""
    tolerance: float | None
    warnings: list[str]
    steps: list[int]
    """Each step that was written. `step` is the last."""
    replaced: dict[str, int]
    """The earlier exports that were at `paths`, each with the step that it held."""


class DemoScore(TypedDict):
    """One test of the demo, at one checkpoint."""

    test: str
    step: int
    conditions: Literal["its own", "shuffled"]
    """Shuffled conditions show what chance alone would score."""
    share: float
    """The share of videos that passed."""


class CurateResult(TypedDict):
    """The result of `curate`."""

    manifest: str | None
    """The path of `clips.jsonl`, or None while other parts are unfinished."""
    parts_left: int
    kept: int
    kept_seconds: float
    rejected: dict[str, int]
    """How many rows were rejected for each reason."""
    failures: list[dict[str, str]]
    """The rows that a stage such as captioning failed on, each with its `id`, `stage`, `fault` and `reason`."""


class StatusResult(TypedDict):
    """The result of `status`."""

    run: str
    """Its folder or URL."""
    state: Literal["running", "stopped", "finished", "failed"]
    killed: bool
    """Whether its job went without a last word. The state is then `failed`."""
    phase: Literal["starting", "cache", "loading", "train", "eval", "validation", "saving"]
    """What the job is doing, or was doing when it ended."""
    step: int
    """The last step taken."""
    steps: int | None
    loss: float | None
    """That of the last step."""
    seconds_left: float | None
    checkpoint: SavedCheckpoint | None
    """The newest one."""
    error: str | None
    host: str | None
    """The machine of rank 0."""
    stepped: str | None
    """When the last step was taken, in ISO 8601."""
    updated: str | None
    """When the job last wrote its status."""


class DemoResult(TypedDict):
    """The result of `run_demo`."""

    run: str
    report: str
    """The path of the run's HTML page."""
    videos: int
    """How many videos each test judged."""
    scores: list[DemoScore]
