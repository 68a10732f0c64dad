import torch

from kinoloom.engine.weights.building import load
from kinoloom.engine.weights.loading import empty_network


def load_network(family):
    """The family's own weights, whole and in float32."""
    network = empty_network(family)
    load(network, family, [], torch.device("cpu"))
    return network.eval()
