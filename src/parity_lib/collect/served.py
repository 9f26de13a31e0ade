"""Record a server: probe it, score the cases, and decode from them cold, warm and concurrently."""

from dataclasses import replace
from itertools import cycle

import numpy as np

from parity_lib.collect.cache import Scratch
from parity_lib.collect.decoding import sample, sampled_prompts
from parity_lib.collect.draws import drafter_path
from parity_lib.collect.lengths import context_length
from parity_lib.collect.passes import batches, greedy
from parity_lib.collect.prepare import checkpoint_of, drafting_of
from parity_lib.collect.provenance import spell
from parity_lib.collect.record import Leftovers, recorded_parameters
from parity_lib.collect.served_inputs import compare_tokenization
from parity_lib.engines.base import Load
from parity_lib.engines.host import open_session
from parity_lib.engines.servers.caller import Caller, UnreadableError
from parity_lib.engines.servers.client import Client
from parity_lib.engines.servers.dialects import Dialect, connect
from parity_lib.engines.servers.probes import probe
from parity_lib.engines.servers.vetting import Row, as_listed
from parity_lib.engines.servers.words import Words
from parity_lib.engines.spec import TORCH, parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.listed import formats
from parity_lib.evidence.records import Item, Mode, Recording, Run, Section, Side
from parity_lib.evidence.served import UNSTATED, Served
from parity_lib.fingerprints import fingerprint_array, fingerprint_code, fingerprint_value
from parity_lib.precision import coarsest
from parity_lib.privacy import public_name
from parity_lib.progress import track
from parity_lib.sampling import Sampling
from parity_lib.settings import Settings
from parity_lib.thresholds import Thresholds
from parity_lib.workloads import Workload

SCORED_PLACES = 16
"""In each case, where every position costs a request."""
BLOCK_TOKENS = 192
"""A prompt this long shares a whole block of vLLM's cache with its branch."""
BRANCH_TOKENS = 4
WARM_REQUESTS = ("repeated", "continued", "branched")
Answers = list[tuple[Item, list[Row]]]


def open_server(settings: Settings) -> Dialect:
    client = Client(parse_engine(settings.candidate).source, settings.request_timeout, settings.retries)
    server = connect(client, settings.served_model, settings.model)
    server.facts["version"] = server.facts.get("version") or server.require_answer().version
    server.choose_extras()
    return server


def record_server(workload: Workload, inputs: Inputs, settings: Settings, portable: bool) -> Recording:
    if inputs.task != "causal":
        raise ParityError(f'a server is checked on what it generates, and "{settings.model}" does not generate')
    checkpoint, server = checkpoint_of(settings, "reference"), open_server(settings)
    if server.facts.get("width") not in (None, inputs.width):
        raise ParityError(
            f"the vocabularies do not match: the server's model has {server.client.quote(server.facts['width'])} "
            f"tokens, and the reference {inputs.width}; set model to the one that it serves"
        )
    leftovers = Leftovers(Scratch())
    with open_session(TORCH, "model") as session:
        words = Words(session, checkpoint)
        caller = Caller(server, probe(server, words, inputs.stop_ids, settings.dtype == "float32"), words, inputs)
        visit = _Visit(caller, settings, context_length(checkpoint))
        sections = visit.one_at_a_time()
        outputs = _fingerprint(sections)
        sections += filter(None, [visit.concurrently(), visit.sampled(leftovers)])
        spelt = compare_tokenization(workload, inputs, caller)
    server.require_answer()
    found, items = caller.probe, [item for section in sections for item in section.items]
    mixed = (found.disagreement or 0) > Thresholds().float32_disagreement
    lists = [section.listed for section in sections if section.listed]
    written, decimals = formats(lists) if lists else ("float32", None)
    precision = coarsest({settings.dtype, written, "float16" if mixed else "float32"})
    assert precision is not None
    recording = Recording(
        side=_describe(server, settings),
        parameters=recorded_parameters(settings, workload),
        workload=workload,
        inputs=inputs,
        own=spelt.own,
        runs=[Run(asked=settings.dtype, precision=precision, outputs=written, sections=sections)],
        notes=[*visit.remarks(), *spelt.notes],
        server=Served(
            kind=server.kind,
            probe=found,
            exchanges=caller.exchanges,
            flaws=dict(caller.flaws),
            positions=caller.positions,
            decimals=decimals,
            counts=spelt.counts,
            trials=spelt.trials,
            refused=spelt.refused,
            hidden=sorted(words.added - set(inputs.stop_ids)) if any(item.inferred for item in items) else [],
            outputs=outputs,
        ),
    )
    recording.words = spell(checkpoint, inputs, items, [])
    if not portable:
        _score_drafter(recording, settings, leftovers)
        recording._scratch = leftovers
    return recording


class _Visit:
    """The passes of one run."""

    def __init__(self, caller: Caller, settings: Settings, context: int) -> None:
        self.caller, self.settings, self.inputs, self.probe = caller, settings, caller.inputs, caller.probe
        self.context = min(context + 1, self.probe.context or context + 1)
        cases = self.inputs.cases
        self.cases = [index for index, case in enumerate(cases) if caller.prompt(index, case.ids) is not None]
        self.notes: list[str] = []
        for case in (cases[index] for index in self.cases):
            if (needs := len(case.ids) + case.decode * (case.max_tokens or settings.max_tokens)) >= self.context:
                raise ParityError(
                    f'case "{case.id}" needs {needs + 1:,} tokens, and the server\'s context holds {self.context:,}; '
                    "start it with a longer context, or leave the case out"
                )

    def _greedy(self, case: int) -> Sampling:
        return greedy(self.inputs, self.inputs.cases[case].max_tokens or self.settings.max_tokens, 0)

    def _fits(self, item: Item) -> bool:
        prompt = item.prompt(self.inputs)
        room = len(prompt) + self._greedy(item.case).max_tokens < self.context
        return room and self.caller.prompt(item.case, prompt) is not None

    def _decode(self, mode: Mode, items: list[Item]) -> Answers:
        return self.caller.decode(mode, items, self._greedy(items[0].case), cold=mode != "warm")

    def _section(self, mode: Mode, answers: Answers) -> Section | None:
        listed = as_listed([row for _, rows in answers for row in rows], self.probe.alternatives)
        return Section(mode=mode, items=[item for item, _ in answers], trace=None, listed=listed) if answers else None

    def one_at_a_time(self) -> list[Section]:
        """Cold requests come first: not every server can be told to pass over its cache."""
        cases = self.inputs.cases
        decodable = [case for case in self.cases if self._fits(Item(case=case))]
        by_length = sorted(decodable, key=lambda case: len(cases[case].ids))
        long = [case for case in by_length if len(cases[case].ids) >= BLOCK_TOKENS][:1] or by_length[-1:]
        chosen = [case for case in decodable if cases[case].decode or case in long]
        self.caller.as_text = set(long)
        alone: Answers = []
        warm: Answers = []
        for case, request in zip(track(chosen, "server: cold, then warm"), cycle(WARM_REQUESTS)):
            alone += (cold := self._decode("alone", [Item(case=case)]))
            for answer, _ in cold:
                warm += self._decode("warm", [self._again(answer, "branched" if case in long else request)])
        scored = self._scored()
        # A case that gave no number at its end must not go unseen: the long ones are seldom decoded.
        seen = {item.case for item, rows in scored if len(rows[-1].alternatives) > 1}
        if not self.probe.scores_prompt:  # it was sent in pieces, and a fault may lie in one long prefill
            seen -= set(by_length[-1:])
        unseen = sorted(set(decodable) - set(chosen) - seen)
        alone += [
            answer for case in track(unseen, "server: the rest") for answer in self._decode("alone", [Item(case=case)])
        ]
        if not alone:
            raise ParityError("the server takes text alone, and no case has a text that is sure to give its ids")
        passes: dict[Mode, Answers] = {"forward": scored, "alone": alone, "warm": warm}
        return [section for mode, answers in passes.items() if (section := self._section(mode, answers))]

    def _again(self, cold: Item, request: str) -> Item:
        """The same prompt, the prompt with its answer, or most of the prompt with another ending."""
        ids, other = (self.inputs.cases[case].ids for case in (cold.case, cold.case - 1))
        item = Item(case=cold.case, request=request)
        if request == "continued":
            item.lead = cold.tokens[:-1]
        elif request == "branched":
            item.kept, item.lead = max(3 * len(ids) // 4, 1), other[-BRANCH_TOKENS:]
        return item if item.lead and self._fits(item) else Item(case=cold.case, request="repeated")

    def _scored(self) -> Answers:
        answers: Answers = []
        chosen = scored_places(self.inputs, self.cases, apart=not self.probe.takes_ids)
        for case in track(self.cases if self.probe.alternatives else [], "server: scoring"):
            places, found = self.inputs.positions(self.inputs.span(case)), self.caller.score(case, chosen[case])
            rows = [Row(alternatives=found.get(place, Row()).alternatives) for place in places]
            answers += [(Item(case=case), rows)] if as_listed(rows, self.probe.alternatives) else []
        return answers

    def concurrently(self) -> Section | None:
        groups = ([Item(case=case) for case in batch if case in self.cases] for batch in batches(self.inputs, "batch"))
        sent = track([group for group in groups if group], "server: concurrently")
        return self._section("batch", [answer for group in sent for answer in self._decode("batch", group)])

    def sampled(self, leftovers: Leftovers) -> Section | None:
        settings, inputs = self.settings, self.inputs
        prompts = [case for case in sampled_prompts(inputs, settings.cross) if case in self.cases]
        if not (settings.temperature and prompts):
            return None
        sampling = replace(
            greedy(inputs, settings.max_tokens, settings.seed),
            temperature=settings.temperature,
            top_k=settings.top_k if settings.top_k < inputs.width else 0,
            top_p=settings.top_p,
            order=settings.sampler_order or self.caller.server.order,
        )
        try:
            return sample(self.caller, prompts, sampling, settings.samples, True, leftovers.scratch.path, "server")
        except UnreadableError:
            self.notes.append("Its samples could not be judged: its replies do not say which tokens were drawn.")
            return None

    def remarks(self) -> list[str]:
        server, left_out = self.caller.server, len(self.inputs.cases) - len(self.cases)
        stops = sorted(self.caller.other_stops)
        found = {
            f"It takes text alone, and no text is sure to give it the ids of {left_out} of the cases: they were left "
            "out.": left_out,
            f"It also stops at the end tokens {stops}, after which the reference would go on.": stops,
            "Its counters moved for other requests too, and were not read for those that overlapped.": server.shared,
            "Some requests failed or timed out, and were sent again.": server.client.retried,
        }
        return [*self.notes, *(note for note, applies in found.items() if applies)]


def scored_places(inputs: Inputs, cases: list[int], apart: bool) -> dict[int, list[int]]:
    """Spread over each case, its last position among them.

    `apart`: no prompt is one token short of another. With its answer, mlx-lm would hold that other whole, and fail.
    """
    taken = {tuple(case.ids) for case in inputs.cases}
    shorter, chosen = {ids[:-1] for ids in taken}, dict[int, list[int]]()
    for case in cases:
        places, chosen[case] = inputs.positions(inputs.span(case)), []
        for place in np.linspace(places[-1], places[0], min(SCORED_PLACES, len(places))).round().astype(int).tolist():
            ids = tuple(inputs.cases[case].ids[: place + 1])
            if not (apart and (ids in shorter or ids[:-1] in taken)):
                chosen[case].insert(0, place)
                taken.add(ids)
                shorter.add(ids[:-1])
    return chosen


def _fingerprint(sections: list[Section]) -> str:
    numbers = [[fingerprint_array(values) for _, values in section.listed or []] for section in sections]
    return fingerprint_value([numbers, [[item.targets for item in section.items] for section in sections]])


def _describe(server: Dialect, settings: Settings) -> Side:
    quote, version = server.client.quote, server.facts.get("version")
    drafter = {"drafter": public_name(settings.draft)} if settings.draft else {}
    return Side(
        engine=server.kind,
        model=UNSTATED if server.model == server.unnamed else quote(public_name(server.model)),
        device=UNSTATED,
        fingerprints={"code": fingerprint_code()},
        environment={server.kind: quote(version)} if version else {},
        speculation=drafter,
    )


def _score_drafter(recording: Recording, settings: Settings, leftovers: Leftovers) -> None:
    """With the drafter's logits, a sample can be tested for a lean toward it."""
    drafting, section = drafting_of(settings), recording.runs[0].section("sampled")
    if section is None or drafting is None or drafting.checkpoint is None:
        return
    (folder := leftovers.folder(settings.dtype)).mkdir()
    with open_session(TORCH, "drafter") as session:
        session.load(Load(TORCH, drafting.checkpoint, "float32", settings.device), recording.inputs)
        for item in track(section.items, "the drafter"):
            session.score(item.span(recording.inputs), drafter_path(folder, item.key), None, True)
