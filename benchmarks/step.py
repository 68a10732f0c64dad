"""A HunyuanVideo-1.5 step at reduced width and depth, beside diffusers' stock model: `python -m benchmarks.step`.

All train every weight in float32 with the same AdamW. The rows between the first and the last take our gains away one
at a time. The stock padding adds 1,985 tokens, so the two sizes come to about 4,000 and 16,000.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.common import arguments, compare
from benchmarks.models import make_trainer, random_model, stepper
from kinoloom.engine.forecast.workload import Workload

SIZES = {"4,000": ((320, 320), 17), "16,000": ((848, 480), 33)}
CASES = {
    "kinoloom": (False, "attention", False),
    "recomputing attention": (False, "full", False),
    "and keeping the padding, with no mask": (False, "full", True),
    "diffusers": (True, "none", False),
}
"""Whether the network is stock, our level of checkpointing, and whether we keep the padding."""


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--tokens", choices=SIZES, action="append")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for tokens in options.tokens or SIZES:
            steps = {}
            for name, (stock, level, pad) in CASES.items():
                family = random_model("hunyuan15", Path(folder), stock=stock, num_attention_heads=2, num_layers=2)
                workload = Workload(family, None, frozenset({"t2v"}), *SIZES[tokens])
                trainer = make_trainer(workload, checkpointing=level)
                stepper(Workload(family, None, workload.tasks, (32, 32), 1), trainer)()  # to warm up
                steps[name] = stepper(workload, trainer, pad=pad)
            compare(f"A step on {workload}", steps, options.rounds)


if __name__ == "__main__":
    main()
