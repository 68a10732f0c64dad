"""The `[train]` table."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from kinoloom.core.errors import InputError
from kinoloom.core.flow import LossWeighting
from kinoloom.core.routing import Routing
from kinoloom.core.settings import Location, Probability
from kinoloom.core.settings.marks import ChangesStep, FitsStage, FixedForRun, KeepsStep
from kinoloom.data.plan.draws import DrawSettings
from kinoloom.engine.training.objectives import open_objective
from kinoloom.engine.training.schedules import ScheduleSettings

_Beta = Annotated[float, Field(ge=0, lt=1)]
_EMA_EXPONENT = 6.937204
"""The exponent of EDM2's power-function EMA whose standard deviation is a tenth of the steps so far."""

IN_EPOCHS = {"steps": "epochs", "save_every": "save_every_epochs"}
"""The keys that count steps, each with the key that takes its place by counting epochs."""
_OPTIMIZER_KEYS = {
    "muon": {"muon_convolutions", "muon_early_epsilon"},
    "prodigy": {"prodigy_d_coef", "prodigy_d0", "prodigy_bias_correction", "prodigy_safeguard_warmup"},
}


class TrainSettings(ScheduleSettings, DrawSettings):
    """How to train. The family gives the defaults."""

    epochs: KeepsStep[PositiveInt | None] = None
    """The run's length in place of `steps`. An epoch is ⌈all training windows, with their repeats, ÷ `batch`⌉ steps."""
    micro_batch: FitsStage[PositiveInt] = 1
    """Samples that a rank runs at once. The rest of its share of the batch is accumulated."""

    objective: FixedForRun[str] = "flow_matching"
    """The loss. A plugin can add others. With several named losses, their sum is trained and each is logged."""
    loss_weighting: ChangesStep[LossWeighting] = "none"
    """Weigh each sample's loss by its noise level: `sigma_sqrt` favours low noise, and `cosmap` the middle."""
    loss_divisor: ChangesStep[Literal["counted", "all"]] = "counted"
    """Average a sample's error over the latents that are `counted`, or over `all`, with clean and masked ones as 0."""
    token_routing: ChangesStep[Annotated[float, Field(ge=0, lt=1)]] = 0.0
    """The share of the video's tokens that skip the middle blocks in training (TREAD), such as 0.5. It is lossy."""
    unrouted_blocks: ChangesStep[tuple[NonNegativeInt, PositiveInt] | None] = None
    """How many first and last blocks see every token. By default [2, 3], but each at most a third of the blocks."""
    optimizer: FixedForRun[Literal["muon", "adamw", "adamw8bit", "prodigy"]] = "muon"
    """`muon` leaves all but matrices to AdamW. `adamw8bit` has 8-bit moments. `prodigy` finds its rate."""
    muon_convolutions: FixedForRun[bool] = False
    """Give Muon the weights of over two dimensions too, such as the patch embedding, with a row for each output."""
    muon_early_epsilon: ChangesStep[bool] = False
    """The AdamW beside Muon adds `epsilon` before its bias correction, so that it counts for more in early steps."""
    prodigy_d_coef: ChangesStep[PositiveFloat] = 1.0
    """What Prodigy multiplies its estimate of the rate by. Try 0.5 to learn less, or 2 to learn more."""
    prodigy_d0: FixedForRun[PositiveFloat] = 1e-6
    """Prodigy's first estimate of the rate, from which it only rises."""
    prodigy_bias_correction: ChangesStep[bool] = False
    """Give Prodigy Adam's bias correction, which acts as a long warm-up."""
    prodigy_safeguard_warmup: ChangesStep[bool] = True
    """Keep a warm-up from inflating Prodigy's estimate."""
    weight_decay: ChangesStep[NonNegativeFloat] = 0.01
    """Decoupled weight decay."""
    betas: ChangesStep[tuple[_Beta, _Beta] | None] = None
    """The decay of AdamW's two moments. By default [0.9, 0.999], or [0.95, 0.95] where AdamW serves beside Muon."""
    epsilon: ChangesStep[PositiveFloat] = 1e-8
    """What AdamW adds to the root of its second moment."""
    max_grad_norm: ChangesStep[NonNegativeFloat] = 1.0
    """The gradient is clipped to this norm; 0 turns clipping off."""
    nonfinite_gradients: ChangesStep[Literal["skip", "zero"]] = "skip"
    """Whether a gradient with NaN or infinity makes its step change nothing, or only has those elements set to 0."""
    ema: FixedForRun[Annotated[float, Field(gt=0, lt=1)] | Literal["power"] | None] = None
    """Keep a moving average of the weights with this decay, such as 0.999, or over a tenth of the run with `power`."""

    precision: KeepsStep[Literal["auto", "float32", "bfloat16"]] = "auto"
    """What the network computes in: by default bfloat16 on a GPU. Trainable weights are always float32."""
    checkpointing: KeepsStep[Literal["auto", "none", "attention", "full", "offload"]] = "auto"
    """Activation checkpointing, from the fastest to the smallest. `auto` takes the fastest that fits, at each start."""
    faster_blocks: KeepsStep[NonNegativeInt] = 0
    """So many blocks take the next faster level of `checkpointing`, which then means `full` if it is `auto`."""
    attention: KeepsStep[Literal["auto", "timed", "flash3", "cudnn", "flash2", "efficient"]] = "auto"
    """The attention kernel on a GPU: the usual one for its generation, the fastest when `timed`, or one by name."""
    fuse: KeepsStep[bool] = False
    """Make query, key and value in one matrix product, and add each LoRA's output within its layer's."""
    compile: KeepsStep[bool] = False
    """Compile the blocks. It takes minutes at the start, and then serves every bucket."""
    fp8: FixedForRun[bool] = False
    """Store the blocks' frozen weights in 8 bits. This rounds them by about 2.6%."""
    fp8_products: FixedForRun[bool] = False
    """Multiply by weights that are in fp8 without widening them, on Ada, Hopper or later. It rounds the tokens too."""
    nf4: FixedForRun[bool] = False
    """Store the blocks' frozen weights in 4 bits. This rounds them by about 9%."""
    swap_blocks: KeepsStep[NonNegativeInt] = 0
    """Keep the frozen weights of so many blocks off the GPU, and stream them in. Training so needs a single rank."""
    check_memory: KeepsStep[bool] = True
    """Refuse to cache, train, sample or evaluate where the forecast says that memory would run out."""
    profile: KeepsStep[PositiveInt | None] = None
    """Write a profiler trace of this step to the run's `profile` folder."""

    save_every: KeepsStep[PositiveInt] = 250
    """Steps between checkpoints. The last step is always saved."""
    save_every_epochs: KeepsStep[PositiveInt | None] = None
    """Epochs between checkpoints, in place of `save_every`."""
    keep: KeepsStep[PositiveInt | Literal["all"]] = 3
    """How many checkpoints to keep, or "all". A run that has begun keeps fewer only if an override says so."""
    checkpoints: Location | None = None
    """A folder or object-store URL for checkpoints, in place of the run's own `checkpoints`."""
    outage_minutes: KeepsStep[Annotated[float, Field(ge=0)]] = 30.0
    """How long `train` and `cache` wait for an object store that has stopped answering."""
    on_change: KeepsStep[Literal["refuse", "amend", "ignore"]] = "refuse"
    """What a run that has begun does if its recipe or data differ: stop, take them as a new stage, or go on without."""
    branch_from: Location | None = None
    """A checkpoint of another run to carry on from, with its optimizer and step."""
    optimizer_from: Location | None = None
    """A `checkpoint-N` of OmniWeaving's trainer, whose optimizer state a new run starts with."""
    damage_limit: KeepsStep[Probability] = 0.05
    """The run stops once a greater share of its draws (counted as at least 200) has met damaged clips."""
    wandb_project: KeepsStep[str | None] = None
    """Also log to this Weights & Biases project. It needs the `wandb` extra, and a login or `WANDB_MODE=offline`."""

    @property
    def quantization(self) -> Literal["fp8", "nf4"] | None:
        """What the blocks' frozen weights are rounded to as they load."""
        return "nf4" if self.nf4 else "fp8" if self.fp8 else None

    @property
    def routing(self) -> Routing | None:
        return Routing(self.token_routing, self.unrouted_blocks) if self.token_routing else None

    @property
    def level(self) -> Literal["none", "attention", "full", "offload"]:
        """The level of activation checkpointing, which is `full` until one has been chosen in the place of `auto`."""
        return "full" if self.checkpointing == "auto" else self.checkpointing

    def in_steps(self, epoch_steps: int) -> Self:
        """These settings with `steps` and `save_every` worked out, where they are given in epochs."""
        epochs = {key: getattr(self, other) for key, other in IN_EPOCHS.items()}
        return self.replace(**{key: number * epoch_steps for key, number in epochs.items() if number})

    def check_quantization(self) -> None:
        if self.fp8 and self.nf4:
            raise InputError("train.fp8 and train.nf4 are both set; leave one out.")

    def check(self, ranks: int) -> None:
        self.check_quantization()
        open_objective(self.objective)
        if self.swap_blocks and ranks > 1:
            raise InputError(
                f"train.swap_blocks needs a single rank, not {ranks}; leave it out, as the ranks share the weights."
            )

    def micro_batches(self, data_ranks: int) -> tuple[int, int]:
        """The most samples that a rank runs at once, and how many such passes make its share of a step."""
        share = math.ceil(self.batch / data_ranks)
        return min(share, self.micro_batch), math.ceil(share / self.micro_batch)

    def ema_decay_at(self, step: int) -> float:
        """The share of the moving average that a step keeps. It starts low, to forget the starting weights soon."""
        if self.ema == "power":
            return (1 - 1 / step) ** (_EMA_EXPONENT + 1)
        return min(self.ema or 0.0, step / (step + 9))

    def unread_keys(self) -> set[str]:
        """The keys that have no effect under this optimizer, schedule and timestep sampler."""
        return self.unread_causes().keys() | self.unread_sigma_keys()

    def unread_causes(self) -> dict[str, str]:
        """For each key that this optimizer, schedule and loss do not read, why not."""
        others = (keys for optimizer, keys in _OPTIMIZER_KEYS.items() if optimizer != self.optimizer)
        causes = {key: f'with optimizer = "{self.optimizer}"' for keys in others for key in keys}
        causes |= self.unread_schedule_keys()
        if self.checkpointing == "none":
            causes["faster_blocks"] = 'with checkpointing = "none"'
        if not self.token_routing:
            causes["unrouted_blocks"] = "without `token_routing`"
        if not self.output_preservation:
            causes["preservation_class"] = "without `output_preservation`"
        return causes
