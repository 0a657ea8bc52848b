"""The tracer against the formulas of propagation."""

import itertools

import numpy as np
import pytest
from scipy.special import fresnel

from cirloc_shared.site import Receiver
from cirloc_training.simulator import Channel, Obstacle, Scene
from cirloc_training.simulator.hall import LOSS_TANGENT, build_hall
from cirloc_training.simulator.paths import DEPARTURE, IMAGINARY, LENGTH, REAL, Tracer, knife_edge

TAG, RECEIVER = (14.0, 10.0, 2.0), (4.0, 10.0, 2.0)
WAVELENGTH_M = Scene().wavelength_m
SOLID_DB = 300


def trace(*obstacles, tag=TAG, receiver=RECEIVER, polarisation=(0, 0, 1), **channel):
    """The lengths, amplitudes and departures of one link's paths in a hall of 40 x 25 x 8 m."""
    receivers = tuple(Receiver(name, tuple(receiver)) for name in "abc")
    channel = Channel(**{"scatter_points": 0, **channel})
    scene = Scene(obstacles=obstacles, receivers=receivers, channel=channel)
    tracer, first = Tracer(build_hall(scene, 300.0), 300.0, 1e-7), np.zeros(1, np.int64)
    total, table = tracer(np.array([tag], float), np.array([polarisation], float), first, first)
    paths = table[0, : total[0]].astype(float)
    amplitude = paths[:, REAL] + 1j * paths[:, IMAGINARY]
    return paths[:, LENGTH], amplitude, paths[:, DEPARTURE : DEPARTURE + 3]


def gain(paths, length_m):
    """The paths of this length together, over a clear one."""
    lengths, amplitudes, _ = paths
    return amplitudes[np.abs(lengths - length_m) < 1e-3].sum() * length_m


def field(paths):
    """All paths together at the carrier."""
    return (paths[1] * np.exp(-2j * np.pi * paths[0] / WAVELENGTH_M)).sum()


def fresnel_coefficients(head_on, cosine):
    permittivity = ((1 + head_on) / (1 - head_on)) ** 2
    permittivity -= 1j * LOSS_TANGENT * (permittivity - 1)
    index = np.sqrt(permittivity)
    refracted = np.sqrt(1 - (1 - cosine**2) / permittivity)  # Snell's law
    return (
        (cosine - index * refracted) / (cosine + index * refracted),
        (index * cosine - refracted) / (index * cosine + refracted),
    )


def behind_knife_edge(v):
    sine, cosine = fresnel(v)
    return (1 + 1j) / 2 * ((0.5 - cosine) - 1j * (0.5 - sine))


@pytest.mark.parametrize("distance_m", [2, 6, 12, 30])
def test_floor_reflects_the_field_in_the_plane_and_a_wall_the_field_across_it(distance_m):
    paths = trace(tag=(4 + distance_m, 10, 2), wall_reflection=0.4, floor_reflection=0.5, bounces=1)
    floor_m, wall_m = np.hypot(distance_m, 4), np.hypot(distance_m, 20)
    assert gain(paths, distance_m) == pytest.approx(1, abs=1e-5)
    assert gain(paths, floor_m) == pytest.approx(
        fresnel_coefficients(0.5, 4 / floor_m)[1], abs=0.01
    )
    assert gain(paths, wall_m) == pytest.approx(fresnel_coefficients(0.4, 20 / wall_m)[0], abs=0.01)


def test_roughness_weakens_a_reflection():
    smooth, rough = (gain(trace(roughness_m=each), 18) for each in (0, 0.01))
    expected = np.exp(-2 * (2 * np.pi * 0.01 / WAVELENGTH_M) ** 2)
    assert rough / smooth == pytest.approx(expected, abs=0.01)


def test_a_tilted_tag_loses_the_cosine():
    assert gain(trace(polarisation=(0, 0.8, 0.6)), 10) == pytest.approx(0.6, abs=1e-4)


@pytest.mark.parametrize("bounces", [1, 2, 3, 4])
def test_an_empty_hall_has_the_images_of_a_box(bounces):
    random, size, found, wanted = np.random.default_rng(bounces), np.array([40, 25, 8]), 0, 0
    orders = np.array(list(itertools.product(range(-4, 5), repeat=3)))
    orders = orders[np.abs(orders).sum(axis=1) <= bounces]
    for _ in range(10):
        tag, receiver = random.uniform(0.5, size - 0.5, (2, 3))
        images = orders * size + np.where(orders % 2, size - receiver, receiver)
        expected_m = np.linalg.norm(images - tag, axis=1)
        lengths = trace(tag=tag, receiver=receiver, bounces=bounces)[0]
        same = np.abs(lengths[:, None] - expected_m) < 1e-3
        assert same.any(axis=1).all()
        assert len(lengths) <= len(orders)
        found, wanted = found + len(lengths), wanted + len(orders)
    # Rays find the higher images, and may miss one that is seen through a narrow aperture.
    assert found / wanted >= (1, 0.99, 0.97, 0.9)[bounces - 1]


def test_a_rack_blocks_and_reflects_only_where_it_stands():
    between = Obstacle(((8.0, 9.0, 0.0), (9.0, 11.0, 3.0)))
    beside = Obstacle(((6.0, 13.0, 0.0), (12.0, 14.0, 3.0)))
    further = Obstacle(((10.0, 13.0, 0.0), (16.0, 14.0, 3.0)))
    echo_m = np.hypot(10, 6)
    assert gain(trace(between), 10) == pytest.approx(0.1, abs=1e-4)
    assert gain(trace(beside), echo_m) == pytest.approx(-0.85, abs=1e-4)
    assert gain(trace(further), echo_m) == 0


def test_knife_edge_is_the_fresnel_integral():
    for v in np.linspace(0, 12, 50):
        wave = knife_edge(v * v / 4) * np.exp(-1j * np.pi * v * v / 2)
        assert wave == pytest.approx(behind_knife_edge(v), abs=0.004)


@pytest.mark.parametrize("over_m", [-0.6, -0.2, -0.01, 0.01, 0.2, 0.6, 1.0])
@pytest.mark.parametrize("edge", ["top", "side"])
def test_the_field_behind_a_screen_is_that_of_a_knife_edge(edge, over_m):
    far = (9.001, 25.0, 2 + over_m) if edge == "top" else (9.001, 10 + over_m, 8.0)
    screen = Obstacle(((9.0, 0.0, 0.0), far), SOLID_DB)
    paths = trace(screen, bounces=0, wall_reflection=0)
    v = over_m * np.sqrt(2 / WAVELENGTH_M * (1 / 5 + 1 / 5))
    clear = np.exp(-2j * np.pi * 10 / WAVELENGTH_M) / 10
    assert field(paths) / clear == pytest.approx(behind_knife_edge(v), abs=0.03)


def test_the_way_over_a_thick_obstacle_is_a_taut_string():
    block = Obstacle(((8.0, 0.0, 0.0), (10.0, 25.0, 3.0)), SOLID_DB)
    paths = trace(block, tag=(14, 15, 2), bounces=0)
    over_m = np.hypot(2 * np.hypot(4, 1) + 2, 5)
    assert paths[0][np.abs(paths[1]) > 1e-7].min() == pytest.approx(over_m, abs=1e-3)
    assert 0.005 < abs(gain(paths, over_m)) < abs(knife_edge((over_m - paths[0][0]) / WAVELENGTH_M))


def test_a_detour_bounces_off_the_floor_and_the_receivers_wall():
    screen = Obstacle(((9.0, 0.0, 0.0), (9.001, 25.0, 3.0)), SOLID_DB)
    paths = trace(screen, receiver=(0.5, 10, 3), bounces=0)
    plain_m, floor_m = np.hypot(5, 1) + 8.5, np.hypot(5, 5) + 8.5
    for length_m in plain_m, floor_m:
        ratio = gain(paths, length_m + 1) / gain(paths, length_m)
        assert ratio == pytest.approx(-0.5, abs=0.06)
    floor = np.abs(paths[0] - floor_m).argmin()
    assert paths[2][floor] == pytest.approx([-(0.5**0.5), 0, -(0.5**0.5)], abs=1e-3)


def test_a_mezzanine_is_a_floor_above_and_a_barrier_below():
    slab = Obstacle(((0.0, 0.0, 3.0), (20.0, 25.0, 3.3)), 20, "wall", walkable=True)
    above = trace(slab, tag=(14, 10, 4.3), receiver=(4, 10, 7.3))
    off_slab_m = np.hypot(10, 5)
    expected = fresnel_coefficients(0.5, 5 / off_slab_m)[1]
    assert gain(above, off_slab_m) == pytest.approx(expected, abs=0.01)
    below = trace(slab, tag=(14, 10, 1.3), receiver=(4, 10, 7.3))
    assert gain(below, np.hypot(10, 6)) == pytest.approx(0.1, abs=1e-4)


def test_scatter_follows_the_radar_equation():
    channel = {"bounces": 0, "scatter_points": 400, "scatter_m2": 3.0}
    points = build_hall(Scene(obstacles=(), channel=Channel(**channel)), 300.0).scatter_at
    legs_m = np.linalg.norm(points - np.array([[TAG], [RECEIVER]]), axis=2)
    lengths, amplitudes, _ = trace(**channel)
    assert lengths[1:] == pytest.approx(legs_m.sum(axis=0), abs=1e-3)
    cross_section_m2 = 4 * np.pi * np.abs(amplitudes[1:] * legs_m.prod(axis=0)) ** 2
    assert cross_section_m2.mean() == pytest.approx(3, rel=0.15)


def test_the_tail_has_its_power_and_decay():
    traced = trace()
    lengths, amplitudes, _ = (
        each[len(traced[0]) :] for each in trace(tail_db=-6, tail_decay_ns=40)
    )
    power, late = np.abs(amplitudes) ** 2, lengths > 20
    assert power.sum() / (np.abs(traced[1][1:]) ** 2).sum() == pytest.approx(0.25, rel=0.15)
    assert lengths.min() > 10
    assert np.polyfit(lengths[late], np.log(power[late]), 1)[0] == pytest.approx(-1 / 12, rel=0.02)


def test_paths_are_the_same_in_both_directions():
    random, boxes, shared, total = np.random.default_rng(0), Scene().boxes, 0, 0
    for _ in range(20):
        ends = random.uniform((12.5, 4, 1), (27, 21, 7), (2, 3))
        there, back = (trace(*boxes, tag=a, receiver=b) for a, b in (ends, ends[::-1]))
        for length_m in there[0][np.abs(there[1]) * there[0] > 0.05]:
            total += 1
            shared += abs(gain(there, length_m) - gain(back, length_m)) < 0.01
    assert total > 200
    assert shared / total > 0.97
