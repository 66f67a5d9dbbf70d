"""From bursts on the core's clock to the SDRAM's pins, through LiteDRAM.

Three clock domains meet here. ``sync`` is the core's. ``sdram`` is the controller's, and has no
relation to it, so all that passes between those two goes through an asynchronous queue.
``sdram_pins`` is twice as fast as ``sdram``, from the same PLL, and their edges coincide.
"""

from typing import Any

from amaranth.hdl import (
    Cat,
    ClockSignal,
    DomainRenamer,
    Instance,
    Module,
    ResetSignal,
    Signal,
    Value,
)
from amaranth.lib import stream, wiring
from amaranth.lib.fifo import AsyncFIFO
from amaranth.lib.wiring import In, Out
from amaranth.utils import exact_log2

from systolica.hdl.board.frames import WORD_BITS
from systolica.hdl.board.sdram import words
from systolica.hdl.board.sdram.start_up import ADDRESS_LINES, StartUp
from systolica.hdl.lib.pipeline import ShiftQueue, below, delay
from systolica.hdl.lib.stage import handshake
from systolica.isa.config import Config

DOMAIN = "sdram"
PIN_DOMAIN = "sdram_pins"
LITEDRAM = "litedram"
"""The name of LiteDRAM's Verilog module."""

OUTPUTS = {
    "cke": Out(1),
    "cs_n": Out(1, init=1),
    "ras_n": Out(1, init=1),
    "cas_n": Out(1, init=1),
    "we_n": Out(1, init=1),
    "ba": Out(exact_log2(words.BANKS)),
    "a": Out(ADDRESS_LINES),
    "dm": Out(words.DATA_LINES // 8),
    "dq_o": Out(words.DATA_LINES),
    "dq_oe": Out(1),
}
PINS = wiring.Signature({**OUTPUTS, "dq_i": In(words.DATA_LINES)})
"""The chip's pins but its clock. Each must pass one more register, in the FPGA's I/O cell."""

_WAITING_BURSTS = 4
_WAITING_WORDS = 32
"""Of those that were read. Half the room is kept for the reads that LiteDRAM has under way."""


class Splitter(wiring.Component):
    """Split bursts into LiteDRAM's commands, of a word each.

    Latency: 1 cycle. Throughput: 1 command per cycle, with no gap between bursts.
    """

    bursts: stream.Interface
    """What to read or write."""
    may_read: Signal
    """There is room for more words."""
    commands: stream.Interface
    """A word's place in the chip: its column, its bank and its row, lowest first."""
    write: Signal
    """Whether that command writes."""

    def __init__(self, config: Config) -> None:
        super().__init__(
            {
                "bursts": In(stream.Signature(words.burst_layout(config))),
                "may_read": In(1),
                "commands": Out(stream.Signature(words.ADDRESS.size)),
                "write": Out(1),
            }
        )

    def elaborate(self, platform: object) -> Module:
        m = Module()
        burst: Any = Signal.like(self.bursts.payload, reset_less=True)
        active = Signal()
        last = Signal(reset_less=True)
        # No burst leaves a pair of rows, so only these bits count on.
        within_rows = burst.address.word[: exact_log2(2 * words.ROW_WORDS)]
        row = burst.address.word[len(within_rows) :]
        moves = self.commands.valid & self.commands.ready
        m.d.comb += [
            self.commands.valid.eq(active & (burst.write | self.may_read)),
            self.commands.payload.eq(Cat(within_rows, burst.address.weights, row)),
            self.write.eq(burst.write),
            self.bursts.ready.eq(~active | (moves & last)),
        ]
        with m.If(self.bursts.ready):
            m.d.sync += active.eq(self.bursts.valid)
            m.d.sync += burst.eq(self.bursts.payload)
            m.d.sync += last.eq(self.bursts.payload.more == 0)
        with m.Elif(moves):
            m.d.sync += within_rows.eq(within_rows + 1)
            m.d.sync += burst.more.eq(burst.more - 1)
            m.d.sync += last.eq(burst.more == 1)
        return m


class SdramController(wiring.Component):
    """Start a chip whose clock is ``chip_mhz``, and then serve bursts in order.

    Latency: about 20 cycles from a read burst to its first word, if its row is open. Throughput:
    1 word per cycle of ``sdram``, less a few cycles for each change of bank and for refresh.
    """

    words: words.Words
    """On the core's clock."""
    pins: Any
    """The ``PINS``, on the clock of ``sdram_pins``."""

    def __init__(self, config: Config, chip_mhz: float) -> None:
        self._config = config
        self._mhz = chip_mhz / 2
        self._late_data = Signal(words.DATA_LINES, name="late_data")
        super().__init__({"words": In(words.signature(config)), "pins": Out(PINS)})

    def elaborate(self, platform: object) -> Module:
        m = Module()
        config = self._config
        layout = words.burst_layout(config)
        in_domain = DomainRenamer(DOMAIN)
        m.submodules.start_up = start_up = in_domain(StartUp(self._mhz))
        m.submodules.next_burst = next_burst = in_domain(ShiftQueue(layout, 1))
        m.submodules.splitter = splitter = in_domain(Splitter(config))

        # One burst's words can come while the last one's go.
        written_words = 2 * words.longest_burst(config.host_bus_bytes)
        bursts = _outward(m, "bursts", self.words.bursts, _WAITING_BURSTS)
        written = _outward(m, "written", self.words.written, written_words)
        read = AsyncFIFO(width=WORD_BITS, depth=_WAITING_WORDS, w_domain=DOMAIN, r_domain="sync")
        m.submodules.read = read
        m.d.comb += [
            *handshake(bursts.r_stream, next_burst.i, start_up.done),
            next_burst.i.payload.eq(bursts.r_data),
            read.r_en.eq(1),
            self.words.read.valid.eq(delay(m, read.r_rdy, reset=True)),
            self.words.read.payload.eq(delay(m, read.r_data)),
        ]
        wiring.connect(m, next_burst.o, splitter.bursts)
        m.d[DOMAIN] += splitter.may_read.eq(below(read.w_level, _WAITING_WORDS // 2))

        early = {
            name: Signal(member.shape, name=f"early_{name}") for name, member in OUTPUTS.items()
        }
        word: Any = words.WRITTEN(written.r_data)
        m.submodules.litedram = Instance(
            LITEDRAM,
            i_sys_clk=ClockSignal(DOMAIN),
            i_sys_rst=ResetSignal(DOMAIN),
            i_sys2x_clk=ClockSignal(PIN_DOMAIN),
            i_start_command=start_up.command,
            i_start_address=start_up.address,
            i_started=start_up.done,
            i_cmd_valid=splitter.commands.valid,
            o_cmd_ready=splitter.commands.ready,
            i_cmd_addr=splitter.commands.payload,
            i_cmd_we=splitter.write,
            o_wdata_ready=written.r_en,
            i_wdata_data=word.data,
            i_wdata_we=word.strb,
            o_rdata_valid=read.w_en,
            o_rdata_data=read.w_data,
            i_dq_i=self._late_data,
            **{f"o_{name}": signal for name, signal in early.items()},
        )
        way_to_pins = self._way_to_pins(early, start_up.done)
        m.submodules.way_to_pins = DomainRenamer(PIN_DOMAIN)(way_to_pins)
        return m

    def _way_to_pins(self, early: dict[str, Signal], started: Signal) -> Module:
        """Registers between LiteDRAM and the I/O cells: two on the way out, and one on the way in.

        The pins lie along a whole edge of the FPGA, which is too far for one of their cycles. The
        odd number also brings read data in the half of a cycle in which LiteDRAM takes them at a
        CAS latency of 3.
        """
        m = Module()
        for name, signal in early.items():
            halfway = Signal(len(signal), init=OUTPUTS[name].init, name=f"halfway_{name}")  # type: ignore[attr-defined]
            m.d.sync += halfway.eq(signal)
            if name == "dm":
                with m.If(~started):
                    m.d.sync += halfway.eq(-1)
            if name == "dq_oe":
                # The I/O cells want the inverse, so with this register no gate stands before them.
                released = Signal(init=1)
                m.d.sync += released.eq(~halfway)
                m.d.comb += self.pins.dq_oe.eq(~released)
            else:
                m.d.sync += getattr(self.pins, name).eq(halfway)
        m.d.sync += self._late_data.eq(self.pins.dq_i)
        return m


def _outward(m: Module, name: str, source: stream.Interface, depth: int) -> Any:
    """A queue that takes ``source`` from the core's clock to the controller's."""
    width = len(Value.cast(source.payload))
    queue: Any = AsyncFIFO(width=width, depth=depth, w_domain="sync", r_domain=DOMAIN)
    m.submodules[name] = queue
    m.d.comb += handshake(source, queue.w_stream)
    m.d.comb += queue.w_data.eq(source.payload)
    return queue
