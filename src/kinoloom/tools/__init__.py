"""What is done around training: checks, evaluation, export, reports, other trainers' files and the demo."""
