"""Training on several ranks: data parallelism, FSDP and HSDP for weights, and Ulysses for sequences."""
