"""Prompt caches as candidate functions: those of the catalogue, and odder ones that only the tests need."""

import copy
from collections import defaultdict

import numpy as np
import torch
from plants import stock

from parity_lib import Generation
from parity_lib.faults.registry import Surroundings
from parity_lib.techniques.prefix_cache import faults as caches
from parity_lib.techniques.prefix_cache.faults import CorruptAt256, SavesIn16Bits  # noqa: F401
from parity_lib.techniques.prefix_cache.on_torch import Store


def with_store(kind):
    return lambda model, dtype: kind(stock(model, dtype))


OneSlot, StaleSuffix, ComparesTheEndsOnly, NeverRestores = map(
    with_store, (caches.OneSlot, caches.StaleSuffix, caches.ComparesTheEndsOnly, caches.NeverRestores)
)


@with_store
class SkipsWhatItHolds(caches.OneSlot):
    """Feeds the tokens past the length of its cache, whatever that holds, and raises if there are none."""

    shows_logits = True

    def reusable(self, prompt):
        return len(self.ids) if super().reusable(prompt) > 3 else 0


@with_store
class RaisesWhenLong(caches.OneSlot):
    def crop(self, shared):
        if shared > 60:
            raise IndexError("no such block")
        super().crop(shared)


@with_store
class ClaimsHitsOnceFilled(caches.NeverRestores):
    def serve(self, prompt, sampling):
        cached = len(prompt) - 1 if self.ids else 0
        return Generation(super().serve(prompt, sampling).tokens, cached_tokens=cached)


@with_store
class RaisesWhenWarmAndHot(caches.OneSlot):
    def generator(self, sampling, shared):
        if shared > 8 and sampling.temperature == 1:
            raise IndexError("no such block")
        return super().generator(sampling, shared)


@with_store
class SeedsOnlyWhenCold(caches.OneSlot):
    def forget(self):
        self.ids = []

    def generator(self, sampling, shared):
        return np.random.default_rng(sampling.seed + (shared > 0))


class Saving(caches.OneSlot):
    """Honest, and it has no `forget`."""

    def save(self, folder):
        torch.save((self.ids, self.cache), folder / "slot.pt")

    def restore(self, folder):
        self.ids, self.cache = torch.load(folder / "slot.pt", weights_only=False)


SavesItsSlot = with_store(Saving)


@with_store
class RestoresNoSlot(Saving):
    def restore(self, folder):
        pass


def one_slot_for_all_weights():
    slot = caches.OneSlot(None)

    def load(model, dtype):
        slot.model = stock(model, dtype)
        return slot

    return load


def keyed(key):
    """A function whose stores live on between its calls, under `key(model, dtype)`."""
    memories = defaultdict(dict)

    def load(model, dtype):
        store = caches.SharesItsEntries(stock(model, dtype))
        store.settle(Surroundings(None, memories[key(model, dtype)]))
        return store

    return load


class SharesRecurrentState(Store):
    """Copies the keys and values, and lets the next request write into the stored recurrent state."""

    def cropped(self, stored, tokens):
        cache = super().cropped(stored, tokens)
        if cache is not None:
            cache.layers[0] = copy.copy(stored.layers[0])
        return cache
