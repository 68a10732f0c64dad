"""Token routing done another way: every token goes through every block, but those that skip are hidden as keys there,
and put back as they were afterwards.
"""

import math
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from kinoloom.families.attention import SelfAttention, attend
from kinoloom.families.ltx2.network import _GatheredKeys
from kinoloom.families.route import Route


@contextmanager
def routing_by_masks():
    """Within it a network draws its route as usual, but follows it by masks. It yields the routes that were drawn."""
    routes, inside = [], []

    def enter(route, block, tokens):
        if block == 0:
            routes.append(route)
        skips = torch.ones(math.prod(route.every.grid), dtype=torch.bool).index_fill(0, route.some.kept, False)
        if block == route.skipped.start:
            inside.append((skips, tokens))
        elif block == route.skipped.stop:
            tokens = torch.where(skips.view(*route.every.grid, 1), inside.pop()[1], tokens)
        return tokens, route._for_every

    def hiding(usual):
        def call(attention, query, key, value):
            if not inside:
                return usual(attention, query, key, value)
            skips = inside[0][0]
            shown = torch.cat([~skips, torch.ones(key.shape[1] - len(skips), dtype=torch.bool)])
            valid = attention.valid and [count - int(skips.sum()) for count in attention.valid]
            return attend(query, key[:, shown], value[:, shown], valid)

        return call

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(Route, enter=enter, narrow=lambda route, block, values: values))
        for kind in (SelfAttention, _GatheredKeys):
            stack.enter_context(patch.object(kind, "__call__", hiding(kind.__call__)))
        yield routes
