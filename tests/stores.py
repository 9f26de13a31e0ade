"""Prompt caches as a user would write them, honest and faulty, each as a candidate function."""

import copy

import numpy as np
import torch
from plants import stock
from transformers import DynamicCache

from parity_lib import Generation
from parity_lib.engines.torch_store import Store
from parity_lib.sampling import distribution, draw, shared_length


class OneSlot:
    """Keeps the latest request's cache, without the last token of its answer. It shows tokens and nothing more."""

    shows_logits = False

    def __init__(self, model, dtype):
        self.model, self.ids, self.cache = stock(model, dtype), [], DynamicCache()

    def generate(self, prompts, sampling):
        return [self.serve(prompt, sampling) for prompt in prompts]

    def reusable(self, prompt):
        return shared_length(self.ids, prompt[:-1])

    def crop(self, shared):
        self.cache.crop(shared - self.cache.get_seq_length())

    def generator(self, sampling, shared):
        return np.random.default_rng(sampling.seed)

    @torch.no_grad()
    def serve(self, prompt, sampling):
        if shared := self.reusable(prompt):
            self.crop(shared)
        else:
            self.cache = DynamicCache()
        rng, tokens, rows, rest = self.generator(sampling, shared), [], [], prompt[shared:]
        while len(tokens) < sampling.max_tokens and not set(tokens[-1:]) & set(sampling.stop_ids):
            logits = self.model(torch.tensor([rest]), cache=self.cache).logits[0, -1]
            rows.append(logits)
            tokens += (rest := [draw(distribution(logits.float().numpy(), sampling), rng)])
        self.ids = prompt + tokens[:-1]
        return Generation(tokens, cached_tokens=shared, logits=torch.stack(rows) if self.shows_logits else None)


class StaleSuffix(OneSlot):
    def crop(self, shared):
        pass


class SkipsWhatItHolds(OneSlot):
    """Feeds the tokens past the length of its cache, whatever that holds, and raises if there are none."""

    shows_logits = True

    def reusable(self, prompt):
        return len(self.ids) if super().reusable(prompt) > 3 else 0


class RaisesWhenLong(OneSlot):
    def crop(self, shared):
        if shared > 60:
            raise IndexError("no such block")
        super().crop(shared)


class ComparesTheEndsOnly(OneSlot):
    def reusable(self, prompt):
        alike = len(prompt) > 8 and prompt[0] == self.ids[0] if self.ids else False
        return min(len(self.ids), len(prompt) - 1) if alike else super().reusable(prompt)


class NeverRestores(OneSlot):
    def reusable(self, prompt):
        return 0


class ClaimsHitsOnceFilled(NeverRestores):
    def serve(self, prompt, sampling):
        cached = len(prompt) - 1 if self.ids else 0
        return Generation(super().serve(prompt, sampling).tokens, cached_tokens=cached)


class RaisesWhenWarmAndHot(OneSlot):
    def generator(self, sampling, shared):
        if shared > 8 and sampling.temperature == 1:
            raise IndexError("no such block")
        return super().generator(sampling, shared)


class SavesItsSlot(OneSlot):
    """Honest, and it has no `forget`."""

    def save(self, folder):
        torch.save((self.ids, self.cache), folder / "slot.pt")

    def restore(self, folder):
        self.ids, self.cache = torch.load(folder / "slot.pt", weights_only=False)


class RestoresNoSlot(SavesItsSlot):
    def restore(self, folder):
        pass


def one_slot_for_all_weights():
    slot = OneSlot.__new__(OneSlot)
    slot.ids = []

    def load(model, dtype):
        slot.model = stock(model, dtype)
        return slot

    return load


class SeedsOnlyWhenCold(OneSlot):
    def forget(self):
        self.ids = []

    def generator(self, sampling, shared):
        return np.random.default_rng(sampling.seed + (shared > 0))


def keyed(key):
    """A function whose stores live on between its calls, under `key(model, dtype)`."""
    shared = {}

    def load(model, dtype):
        store = Store(stock(model, dtype))
        store.entries = shared.setdefault(key(model, dtype), store.entries)
        return store

    return load


class SavesIn16Bits(Store):
    def restore(self, folder):
        super().restore(folder)
        for layer in self.entries[-1][1].layers[1:]:
            layer.values = layer.values.half().float()


class CorruptAt256(Store):
    def fetch(self, prompt):
        cached, cache = super().fetch(prompt)
        if cached == 256:
            cache.layers[1].values[..., -1, :] = 0
        return cached, cache


class SharesRecurrentState(Store):
    """Copies the keys and values, and lets the next request write into the stored recurrent state."""

    def cropped(self, stored, tokens):
        cache = super().cropped(stored, tokens)
        if cache is not None:
            cache.layers[0] = copy.copy(stored.layers[0])
        return cache


def with_store(kind):
    return lambda model, dtype: kind(stock(model, dtype))
