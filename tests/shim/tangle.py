"""Random, legal driver calls whose lifetimes overlap, for test_tangle.py to run in a member."""

import os
import random
from contextlib import suppress
from ctypes import byref, c_uint64

from rayquota.doctor.driver import OUT_OF_MEMORY, CudaError, Driver, struct

KiB, MiB = 2**10, 2**20
PAGE, STEP = 2 * MiB, 32 * MiB
MOVES = []


def move(function):
    MOVES.append(function)
    return function


class NothingToUse(Exception):
    """The move needs something that the process doesn't hold."""


class Tangle:
    def __init__(self, seed):
        self.cu, self.chance = Driver(), random.Random(seed)
        self.cu.use()
        self.primary = self.cu.get("cuCtxGetCurrent")
        self.stream = self.cu.get("cuStreamCreate", 1)
        self.pools = [self.cu.get("cuDeviceGetDefaultMemPool", 0)]
        self.owned = {self.primary: []}  # what dies with each context
        self.pooled, self.handles, self.mappings, self.exports, self.graphs = [], [], [], [], []
        self.most = 0

    def step(self):
        """Make one move. Returns its name and, if it was refused, the most that it could take."""
        chosen = self.chance.choice(MOVES)
        try:
            with suppress(NothingToUse):
                chosen(self)
        except CudaError as error:
            if error.code != OUT_OF_MEMORY:
                raise
            return chosen.__name__, self.most
        finally:
            self.cu.cuCtxSetCurrent(self.primary)
        return chosen.__name__, None

    def empty_caches(self):
        for pool in self.pools:
            self.cu.cuMemPoolTrimTo(pool, 0)
        self.trim_graphs()

    def size(self, unit, rounding=PAGE):
        size = unit * self.chance.choice([1, 1, 2, 3, 5, 8, 15, 16, 17, 48])
        self.most = -(-size // rounding) * rounding
        return size

    def pick(self, items):
        if not items:
            raise NothingToUse
        return self.chance.choice(items)

    def take(self, items):
        items.remove(item := self.pick(items))
        return item

    # Contexts, and what dies with them

    @move
    def create_context(self):
        self.most = 0
        if len(self.owned) < 3:
            self.owned[self.cu.get("cuCtxCreate_v2", 0, 0)] = []

    @move
    def destroy_context(self):
        del self.owned[context := self.pick(list(self.owned)[1:])]
        self.cu.cuCtxDestroy_v2(context)

    @move
    def allocate(self):
        self.cu.cuCtxSetCurrent(context := self.pick(list(self.owned)))
        family = self.pick([self.cu.plain, self.cu.pitched, self.cu.managed, self.cu.array])
        self.owned[context].append(family(self.size(self.pick([64 * KiB, PAGE]))))

    @move
    def free(self):
        self.cu.cuCtxSetCurrent(context := self.pick(list(self.owned)))
        self.take(self.owned[context])()

    @move
    def measure(self):
        self.pick([self.cu.memory, lambda: self.cu.cuCtxSetLimit(0, 1024)])()

    # Pools

    @move
    def create_pool(self):
        if len(self.pools) < 3:
            self.pools.append(self.cu.get("cuMemPoolCreate", struct(1, 0, 1, 0)))

    @move
    def destroy_pool(self):
        self.pools.remove(pool := self.pick(self.pools[1:]))
        self.cu.cuMemPoolDestroy(pool)

    @move
    def set_threshold(self):
        keep = c_uint64(self.pick([0, 64 * MiB, 2**64 - 1]))
        self.cu.cuMemPoolSetAttribute(self.pick(self.pools), 4, byref(keep))

    @move
    def allocate_from_pool(self):
        size, pool = self.size(PAGE, STEP), self.pick(self.pools)
        self.pooled.append(self.cu.get("cuMemAllocFromPoolAsync", size, pool, self.stream))

    @move
    def free_in_stream(self):
        self.cu.cuMemFreeAsync(self.take(self.pooled), self.stream)

    @move
    def free_at_once(self):
        self.cu.cuMemFree_v2(self.take(self.pooled))

    @move
    def trim(self):
        self.cu.cuMemPoolTrimTo(self.pick(self.pools), 0)

    @move
    def synchronise(self):
        self.cu.cuStreamSynchronize(self.stream)

    # Graphs

    @move
    def build_graph(self):
        """One that takes memory and either frees it or keeps it."""
        graph, size = c_uint64(), self.size(PAGE, STEP)
        self.cu.cuStreamBeginCapture_v2(self.stream, 2)
        address = self.cu.get("cuMemAllocAsync", size, self.stream)
        if scratch := self.chance.random() < 0.5:
            self.cu.cuMemFreeAsync(address, self.stream)
        self.cu.cuStreamEndCapture(self.stream, byref(graph))
        executable = self.cu.get("cuGraphInstantiateWithFlags", graph, 1)  # frees on relaunch
        self.cu.cuGraphDestroy(graph)
        self.graphs.append((executable, self.most, None if scratch else address))

    @move
    def launch(self):
        executable, self.most, kept = self.pick(self.graphs)
        self.cu.cuGraphLaunch(executable, self.stream)
        if kept and kept not in self.pooled:
            self.pooled.append(kept)

    @move
    def destroy_graph(self):
        self.cu.cuGraphExecDestroy(self.take(self.graphs)[0])

    @move
    def trim_graphs(self):
        self.cu.cuDeviceGraphMemTrim(0)

    # Virtual memory

    @move
    def create(self):
        size = self.size(PAGE)
        self.handles.append((self.cu.get("cuMemCreate", size, struct(1, 1, 1, 0), 0), size))

    @move
    def release(self):
        for _ in range(3):  # as three moves make handles
            self.cu.cuMemRelease(self.take(self.handles)[0])

    @move
    def map(self):
        handle, size = self.pick(self.handles)
        address = self.cu.get("cuMemAddressReserve", size, 0, 0, 0)
        self.cu.cuMemMap(address, size, 0, handle, 0)
        self.mappings.append((address, size))

    @move
    def unmap(self):
        self.cu.cuMemUnmap(*self.take(self.mappings))

    @move
    def retain(self):
        address, size = self.pick(self.mappings)
        self.handles.append((self.cu.get("cuMemRetainAllocationHandle", address), size))

    @move
    def export(self):
        handle, size = self.pick(self.handles)
        self.exports.append((self.cu.get("cuMemExportToShareableHandle", handle, 1, 0), size))

    @move
    def import_own(self):
        fd, size = self.pick(self.exports)
        self.handles.append((self.cu.get("cuMemImportFromShareableHandle", fd, 1), size))

    @move
    def close(self):
        os.close(self.take(self.exports)[0])
