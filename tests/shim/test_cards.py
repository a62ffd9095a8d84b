"""Memory is charged to the card that holds it, and a member sees its quota as that card."""

import shutil
import subprocess

import pytest
from harness import OOM, GiB, MiB

from rayquota.errors import CardError, SizeError

COST = 300 * MiB
NVML = """
    import pynvml
    pynvml.nvmlInit()
    def nvml(index, version=None):
        memory = pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(index), version)
        return memory.total, memory.free, memory.used
"""
IN_A_PID_NAMESPACE = ("unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child")


def charges(node, member):
    ledger = [member.used(i) for i in (0, 1)]
    assert ledger == [node.simulator.used(i) for i in (0, 1)]
    return ledger


@pytest.mark.parametrize("when", ["before the shim loads", "after"])
@pytest.mark.parametrize("nvml_first", [True, False])
@pytest.mark.parametrize(
    ("visible", "cuda_order", "first_card"),
    [
        ("0,1", [0, 1], 0),
        ("1,0", [0, 1], 1),
        ("0,1", [1, 0], 1),
        ("{1},{0}", [0, 1], 1),
        ("{1:.12},{0:.12}", [1, 0], 1),
    ],
)
def test_the_same_charges_however_the_cards_are_named(
    simulate, visible, cuda_order, first_card, nvml_first, when
):
    node = simulate(context_cost=COST, cuda_order=cuda_order)
    visible = visible.format(*node.uuids)
    member = node.member(context=False, CUDA_VISIBLE_DEVICES="1" if when == "after" else visible)
    member("os.environ['CUDA_VISIBLE_DEVICES'] = visible", visible=visible)
    take = "cu.use(0); cu.plain(3 * GiB); cu.use(1); cu.plain(2 * GiB)"
    for source in (NVML, take) if nvml_first else (take, NVML):
        member(source)

    assert charges(node, member)[first_card] == 3 * GiB + COST
    assert charges(node, member)[1 - first_card] == 2 * GiB + COST
    assert member("nvml(card)", card=first_card) == (4 * GiB, GiB - COST, 3 * GiB + COST)
    assert member("cu.uuids()[0]") == node.uuids[first_card]


def test_the_same_charges_in_pid_namespaces(simulate):
    if not shutil.which("unshare") or subprocess.run([*IN_A_PID_NAMESPACE, "true"]).returncode:
        pytest.skip("this kernel won't make a PID namespace")
    node = simulate(context_cost=COST)
    members = [node.member(prefix=IN_A_PID_NAMESPACE, CUDA_VISIBLE_DEVICES="1") for _ in range(2)]
    for size, member in enumerate(members, 2):
        assert member("cu.plain(size * GiB); os.getpid()", size=size) == 1
        assert member("cu.memory()[0]") == (4 - size) * GiB - COST
    assert [member.used(1) for member in members] == [2 * GiB + COST, 3 * GiB + COST]


def test_a_card_outside_the_quota_has_no_memory_for_it(simulate):
    node = simulate()
    member = node.process(preload=True, CUDA_VISIBLE_DEVICES="1")
    member(
        """
        from rayquota import quota, report
        quota.Quota("rank", "actor", {uuid: 4 * GiB}).bind()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"
        cu.use(1)
        cu.plain(3 * GiB)
        """,
        uuid=node.uuids[1],
    )
    assert member("code(cu.use, 0), cu.get('cuDeviceTotalMem_v2', 0)") == (OOM, 0)
    assert [node.simulator.used(i) for i in (0, 1)] == [0, 3 * GiB]
    assert member("report.usage()['refusals'][0]['cause']") == "foreign"
    assert f'quota "rank" has no memory on {node.uuids[0]}' in member.stderr


@pytest.mark.parametrize("order", ["", "PCI_BUS_ID"])
def test_indices_resolve_as_cuda_would_without_starting_it(simulate, order):
    node = simulate("3x16GiB", cuda_order=[2, 0, 1])
    process = node.process(**({"CUDA_DEVICE_ORDER": order} if order else {}))
    resolved = process("from rayquota import cards; [c.uuid for c in cards.resolve('012')]")
    assert process.pid not in node.simulator.initialized_pids()
    assert node.simulator.contexts_created() == 0
    assert resolved == process("cu.uuids()")
    assert process("cards.resolve([prefix])[0].uuid", prefix=node.uuids[1][:13]) == node.uuids[1]
    with pytest.raises(CardError, match="'7' does not name one card"):
        process("cards.resolve(['7'])")


@pytest.mark.one_card
def test_nvidias_own_bindings_see_the_quota_as_the_card(node):
    member = node.member(4 * GiB, context=False)
    member(NVML)
    free, total, size = member("""
        from cuda.bindings import driver as d
        d.cuInit(0)
        d.cuCtxSetCurrent(d.cuDevicePrimaryCtxRetain(0)[1])
        assert d.cuMemAlloc(GiB)[0] == 0 and d.cuMemAlloc(3 * GiB)[0] == 2
        *d.cuMemGetInfo()[1:], d.cuDeviceTotalMem(0)[1]
    """)
    used = member.used()
    assert (free, total, size) == (4 * GiB - used, 4 * GiB, 4 * GiB)
    assert member("nvml(0)") == member("nvml(0, pynvml.nvmlMemory_v2)") == (total, free, used)


def test_a_neighbour_does_not_move_the_view_until_the_card_runs_short(simulate):
    node = simulate()
    member, neighbour = node.member(), node.member(12 * GiB)
    neighbour("release = cu.plain(12 * GiB)")
    assert member("cu.memory()") == (4 * GiB, 4 * GiB)
    neighbour("release()")
    assert member("cu.memory()") == (4 * GiB, 4 * GiB)
    node.simulator.add_stranger(0, 15 * GiB, pid=1)
    member(NVML)
    assert member("cu.memory(), nvml(0)[:2]") == ((1 * GiB, 4 * GiB), (4 * GiB, 1 * GiB))


def test_our_own_tools_and_outsiders_see_the_physical_card(simulate):
    node = simulate()
    assert node.member()("from rayquota import cards; cards.node_cards()[0].capacity") == 16 * GiB
    outsider = node.process(preload=True)
    assert outsider("cu.use(); cu.plain(10 * GiB); cu.memory()") == (6 * GiB, 16 * GiB)
    assert node.status()["cards"][0]["unmanaged"] == 10 * GiB


def test_nvmls_total_is_more_than_a_card_can_hold(simulate):
    node = simulate("1x47622258688B", reserve=48_305_799_168 - 47_622_258_688)
    with pytest.raises(SizeError, match=r"largest quota that fits is 45416MiB \(47622258688 bytes"):
        node.member(48_305_799_168)
    assert node.member(47_622_258_688)("code(cu.plain, 45416 * MiB)") == 0


@pytest.mark.parametrize(("option", "cause"), [("mig", "MIG"), ("integrated", "integrated memory")])
def test_cards_that_cannot_be_limited_are_refused_at_the_start(simulate, option, cause):
    node = simulate(**{option: True})
    done = node.cli("run", "--gpu-memory", "1GiB", "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr
    with pytest.raises(CardError, match=cause):
        node.process()("from rayquota import cards; cards.resolve(['0'])")
