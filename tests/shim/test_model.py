"""Random calls from several threads and processes, with kills, checked against the simulator."""

import tempfile
from pathlib import Path

from harness import OOM, KiB, MiB, Node
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from rayquota.doctor.driver import Driver

LIMIT, CONTEXT = 512 * MiB, 24 * MiB

# What a request takes from the card when it can reuse nothing, by the simulator's own rules.
ROUNDING = dict.fromkeys(Driver.FAMILIES, 2 * MiB) | {"pool": 32 * MiB, "graph": 32 * MiB}
ROUNDING |= {"array": 64 * KiB, "mipmapped": 64 * KiB}

PRELUDE = """
    from concurrent.futures import ThreadPoolExecutor
    threads, held = ThreadPoolExecutor(4), []
    contexts = [cu.get("cuDevicePrimaryCtxRetain", card) for card in (0, 1)]
    def take(request):
        family, size, card = request
        cu.cuCtxSetCurrent(contexts[card])
        return code(lambda: held.append((card, getattr(cu, family)(size))))
    def give(entry):
        cu.cuCtxSetCurrent(contexts[entry[0]])
        entry[1]()
"""

sizes = st.one_of(
    st.integers(1, 32).map(lambda n: n * 64 * KiB), st.integers(1, 300).map(lambda n: n * MiB)
)
requests = st.tuples(st.sampled_from(Driver.FAMILIES), sizes, st.integers(0, 1)).map(
    lambda r: (r[0], -(-r[1] // (2 * MiB)) * 2 * MiB, r[2]) if r[0] == "vmm" else r
)
seats = st.integers(0, 2)


def cost(request):
    unit = ROUNDING[request[0]]
    return -(-request[1] // unit) * unit


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.TemporaryDirectory()
        self.node = Node(Path(self.folder.name), "2x4GiB", context_cost=CONTEXT)
        self.anchor = self.node.member(LIMIT, context=False)
        self.members = [self.start() for _ in range(3)]

    def start(self):
        member = self.node.join(self.anchor, context=False)
        member("cu.cuInit(0)")
        member(PRELUDE)
        return member

    def teardown(self):
        self.node.close()
        self.folder.cleanup()

    @rule(seat=seats, request=requests)
    def take(self, seat, request):
        before = self.node.simulator.used(request[2])
        result = self.members[seat]("take(request)", request=request)
        assert result == 0 or (result == OOM and before + cost(request) > LIMIT)

    @rule(batches=st.lists(st.lists(requests, min_size=1, max_size=4), min_size=3, max_size=3))
    def take_at_once(self, batches):
        before = [self.node.simulator.used(card) for card in (0, 1)]
        for member, batch in zip(self.members, batches, strict=True):
            member.send("list(threads.map(take, batch))", batch=batch)
        results = [result for member in self.members for result in member.receive()]
        asked = [request for batch in batches for request in batch]
        for request, result in zip(asked, results, strict=True):
            most = before[request[2]] + sum(cost(r) for r in asked if r[2] == request[2])
            assert result == 0 or (result == OOM and most > LIMIT)

    @rule(seat=seats, stride=st.integers(1, 3))
    def give_back(self, seat, stride):
        self.members[seat]("list(threads.map(give, held[::n])); del held[::n]", n=stride)

    @rule(seat=seats, last_words=st.lists(requests, max_size=4))
    def kill(self, seat, last_words):
        self.members[seat].send("list(threads.map(take, batch))", batch=last_words)
        self.members[seat].kill()
        self.members[seat] = self.start()

    @invariant()
    def the_ledger_equals_the_books(self):
        record = self.anchor.record()
        for card, uuid in enumerate(self.node.uuids):
            charged = {
                member["pid"]: share["used"]
                for member in record["members"]
                for share in member["cards"]
                if share["uuid"] == uuid
            }
            assert charged == self.node.simulator.processes(card)
            assert sum(charged.values()) <= LIMIT


Machine.TestCase.settings = settings(
    max_examples=12,
    stateful_step_count=40,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
TestRandomCalls = Machine.TestCase
