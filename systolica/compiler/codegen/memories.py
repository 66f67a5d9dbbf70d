"""The contents of host memory and weight memory, as the instructions are emitted."""

import hashlib
from collections.abc import Hashable

from systolica.compiler.ir.tensor import Storage
from systolica.compiler.schedule.place import Placement
from systolica.isa.config import ADDRESS_BITS, Config
from systolica.isa.tiles import Stored, Weights, store_smallest

TENSORS = 1 << ADDRESS_BITS
"""A stand-in for the address of the first tensor in host memory, above every real address.

The tensors follow the code, whose length is not known yet. The linker puts the real address in.
"""


class Pool:
    """Constants, one after another in whole bus beats. Equal ones are stored once."""

    def __init__(self, beat: int) -> None:
        self.data = bytearray()
        self._beat = beat
        self._addresses: dict[bytes, int] = {}

    def add(self, data: bytes) -> int:
        """The address of ``data``."""
        digest = hashlib.sha256(data).digest()  # As a key, the data itself would be held twice.
        if digest not in self._addresses:
            self._addresses[digest] = len(self.data)
            self.data += data
            self.data += bytes(-len(data) % self._beat)
        return self._addresses[digest]


class Memories:
    """Constants and tiles so far."""

    def __init__(self, config: Config, placement: Placement) -> None:
        self._config = config
        self._placement = placement
        self._constants = Pool(config.host_bus_bytes)
        self._weights = Pool(config.weight_bus_bytes)
        self.constants = self._constants.data
        """The start of host memory."""
        self.weights = self._weights.data
        self.tensor_bytes = placement.host_size
        """What the tensors that are not resident take of host memory."""
        self._stored: dict[Hashable, Stored] = {}
        self._added: dict[Storage, int] = {}
        """The address of each constant tensor. Finding that in the pool reads all its bytes."""

    def smallest(self, tiles: Weights, zero_point: int) -> Stored:
        """``tiles`` in their smallest format. Those that come again, as in stripes, are known."""
        key = hashlib.blake2b(tiles.tobytes()).digest(), tiles.dtype, zero_point
        if key not in self._stored:
            self._stored[key] = store_smallest(tiles, zero_point, self._config)
        return self._stored[key]

    def add_weights(self, tiles: bytes) -> int:
        """The address of ``tiles`` in weight memory."""
        return self._weights.add(tiles)

    def add_constant(self, data: bytes) -> int:
        """The address of ``data`` in host memory."""
        return self._constants.add(data)

    def host_address(self, storage: Storage) -> int:
        """Where a storage lies in host memory. Unless it is constant, that counts from TENSORS."""
        if storage.data is None:
            return TENSORS + self._placement.host[storage]
        if storage not in self._added:
            self._added[storage] = self.add_constant(storage.data)
        return self._added[storage]
