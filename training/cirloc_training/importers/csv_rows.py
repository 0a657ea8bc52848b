"""A CSV file with a row per burst and receiver, timed in ticks or by a DW1000's stamps."""

import math
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cirloc_shared.columns import Cir
from cirloc_shared.errors import CirlocError
from cirloc_shared.files import check_output
from cirloc_shared.site import MAX_TAG_ID, Radio, Site
from cirloc_shared.tables import Chunk, Table
from cirloc_training.importers.links import MAX_LINKS, METRES, Indices, Links, write_links

DW1000_TICK_RATE_HZ = 128 * 499.2e6
DW1000_TICKS_PER_TAP, DW1000_BITS = 64, 40
DW1000_COLUMNS = ("rx_stamp", "fp_index_raw", "first_tap")
MAX_TAP = 1e30


def import_csv(
    source: Path, out: Path, site: Site, position_unit: str | None = None, force: bool = False
) -> int:
    """Write the recording `out`, and return the number of its bursts."""
    check_output(out, force)
    taps = [f"{part}{tap}" for tap in range(site.radio.taps) for part in "iq"]
    table = Table(source, ["burst", "receiver", "time_s", *taps], logged=True)
    if f"i{site.radio.taps}" in table:
        raise CirlocError(f"{source} has more taps than the site's {site.radio.taps}")
    _check_columns(table, site.radio, position_unit)
    out.parent.mkdir(parents=True, exist_ok=True)
    # Rows may come in any order, so their taps wait on disk until all the bursts are known.
    with tempfile.TemporaryFile(dir=out.parent) as spool:
        parts, count, whole = [], 0, True
        for chunk in table.chunks():
            if (count := count + len(chunk)) > MAX_LINKS:
                raise CirlocError(f"{source} has over {MAX_LINKS:,} rows; import it in parts")
            parts.append(_links(chunk, site, METRES[position_unit or "m"]))
            values = chunk.numbers(taps, limit=MAX_TAP).astype(np.float32)
            whole &= np.array_equal(values, np.clip(np.rint(values), -32768, 32767))
            spool.write(values.tobytes())
        if not parts:
            raise CirlocError(f"{source} has a header but no rows")

        def read(rows: slice) -> Cir:
            size = len(taps) * 4
            spool.seek(rows.start * size)
            values = np.frombuffer(spool.read((rows.stop - rows.start) * size), np.float32)
            cir = values.reshape(-1, site.radio.taps, 2)
            return cir.astype(np.int16) if whole else cir

        return write_links(source, Links.concatenate(parts), read, site, out, force)


def _check_columns(table: Table, radio: Radio, position_unit: str | None) -> None:
    if any(axis in table for axis in "xyz"):
        if not all(axis in table for axis in "xyz"):
            raise CirlocError(f"{table.path} needs all of the columns x, y and z, or none")
        if position_unit is None:
            raise CirlocError(f"{table.path} has positions; give their --position-unit")
    if "window_start" in table:
        return
    if not all(name in table for name in DW1000_COLUMNS):
        raise CirlocError(
            f"{table.path} needs the column window_start, or a DW1000's {', '.join(DW1000_COLUMNS)}"
        )
    rates = radio.tick_rate_hz, radio.sample_rate_hz * DW1000_TICKS_PER_TAP
    same = all(math.isclose(rate, DW1000_TICK_RATE_HZ, rel_tol=1e-6) for rate in rates)
    if not same or radio.counter_bits != DW1000_BITS:
        raise CirlocError(
            f"{table.path} has a DW1000's stamps, so the site's radio needs sample_rate_hz = "
            f"998.4e6, tick_rate_hz = 63.8976e9 and counter_bits = {DW1000_BITS}"
        )


def _links(chunk: Chunk, site: Site, unit_m: float) -> Links:
    table, count = chunk.table, len(chunk)
    typed, names = chunk.text("receiver"), pa.array(site.names)
    any_case = pc.index_in(pc.utf8_lower(typed), pc.utf8_lower(names))
    receiver = np.array(pc.coalesce(pc.index_in(typed, names), any_case).fill_null(-1))
    chunk.require(receiver >= 0, ["receiver"], f"is none of {', '.join(site.names):.200}")
    tag = np.zeros(count, np.int64)
    if "tag" in table:
        tag = chunk.integers("tag")
        chunk.require((tag >= 0) & (tag <= MAX_TAG_ID), ["tag"], f"is not from 0 to {MAX_TAG_ID}")
    # The site file has the reference tags' positions, so their rows may leave the labels empty.
    moving = ~np.isin(tag, [each.id for each in site.reference_tags])
    labelled = Chunk(table, chunk.cells.filter(moving), chunk.rows[moving])
    position = np.zeros((count, 3 * ("x" in table)))
    segment = np.zeros((count, int("segment" in table)), np.int64)
    if position.size:
        position[moving] = labelled.numbers(["x", "y", "z"]) * unit_m
    if segment.size:
        segment[moving, 0] = labelled.integers("segment")
    return Links(
        chunk.rows,
        chunk.integers("burst"),
        tag,
        receiver.astype(np.int64),
        chunk.integers("window_start") if "window_start" in table else _dw1000(chunk, site.radio),
        chunk.numbers(["time_s"])[:, 0],
        position,
        segment,
    )


def _dw1000(chunk: Chunk, radio: Radio) -> Indices:
    """The stamp marks the first path, whose raw index counts ticks from the accumulator's start."""
    stamp, index, first_tap = map(chunk.integers, DW1000_COLUMNS)
    chunk.require(stamp >> DW1000_BITS == 0, ["rx_stamp"], f"does not fit {DW1000_BITS} bits")
    inside = index - first_tap * DW1000_TICKS_PER_TAP
    chunk.require(
        (inside >= 0) & (inside < radio.taps * DW1000_TICKS_PER_TAP),
        ["fp_index_raw"],
        "lies outside the window; it is the register's value, in 64ths of a tap (about 47680)",
    )
    return np.asarray((stamp - inside) % 2**DW1000_BITS)
