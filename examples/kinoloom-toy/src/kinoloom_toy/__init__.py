"""An example plugin for Kinoloom: the family `toy`, the format `playlist` and the objective `flow_and_motion`."""
