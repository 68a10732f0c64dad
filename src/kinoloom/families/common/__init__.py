"""What families with released weights are built from.

Finding:  `family` is their base class, `parts` says where each part is, and `hub` fetches it.
Reading:  `files` reads configs and tensors, `names` translates the tensors' names, `literals` reads prompt templates.
Running:  `modules` fills diffusers' models and `encoders` transformers'; `codec`, `qwen` and `solvers` run them.
"""
