"""From sources to examples: the index, the plan and the pixels. No model code."""
