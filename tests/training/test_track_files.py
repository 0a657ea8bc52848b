import numpy as np
import pytest

from cirloc_shared.errors import CirlocError
from cirloc_training.survey.track_file import TrackFormat, read_track

TIME_S = np.arange(20) / 4
WAY = np.column_stack([12 + TIME_S, 7 + TIME_S / 2, np.full(20, 1.5)])
MOTIVE = (
    "Format Version,1.23,Export Frame Rate,4.000000,Length Units,Millimeters\n\n"
    ",Type" + ",Rigid Body" * 7 + ",Rigid Body Marker" * 3 + "\n,ID" + ",1" * 10 + "\n"
    "," + ",Rotation" * 4 + ",Position" * 6 + "\nFrame,Time (Seconds),X,Y,Z,W,X,Y,Z,X,Y,Z\n"
)
VICON = "Objects\n4\n,,cart:cart,,,,,\nFrame,Sub Frame,RX,RY,RZ,TX,TY,TZ\n,,rad,rad,rad,mm,mm,mm\n"
TWO_BODIES = "t,x,y,z,x,y,z\n", "{t},1,1,1,{x},{y},{z}"


def read(tmp_path, head, row, end="\n", **form):
    """In `row`, X, Y and Z are in millimetres, and the times of day pass midnight."""
    rows = []
    for i, (t, (x, y, z)) in enumerate(zip(TIME_S, WAY, strict=True)):
        night = t < 2
        second = f"{(t + 58) % 60:05.2f}"
        day = f"{'23:59' if night else '00:00'}:{second}"
        us = f"1/15/2027 11:59:{second} PM" if night else f"1/16/2027 12:00:{second} AM"
        mm = {"X": x * 1000, "Y": y * 1000, "Z": z * 1000}
        rows.append(row.format(i=i, t=t, ms=t * 1000, day=day, us=us, x=x, y=y, z=z, **mm))
    (tmp_path / "track.csv").write_text(head + "\n".join(rows) + end, encoding="utf-8")
    return read_track(tmp_path / "track.csv", TrackFormat(**form))


@pytest.mark.parametrize(
    ("head", "row", "form"),
    [
        ("# truth\n# timestamp tx ty tz qx qy qz qw\n", "{t} {x} {y} {z} 0 0 0 1", {}),
        ("\ufeff", "{t:e} {x} {y} {z} 0 0 0 1", {}),
        ("time (ms)  x (mm)  y (mm)  z (mm)\n", "{ms:9} {X:9}\t{Y:9} {Z:9} ", {}),
        ("", "P{i},{y},{x},{z},{day}", {"columns": ("5", "3", "2", "4")}),
        ("when,a,b,c\n", "{t},{x},{y},{z}", {"columns": ("1", "2", "3", "4")}),
        (MOTIVE, "{i},{t},0,0,0,1,{X},{Z},-{Y},1,2,3", {}),
        (MOTIVE, "{i},{t},0,0,0,1,{X},{Y},{Z},1,2,3", {}),
        (MOTIVE, "{i},{t},0,0,0,1,{X},{Z},-{Y},1,2,3", {"columns": ("Frame", "X", "-Z", "Y")}),
        (VICON, "{i},0,0,0,0,{X},{Y},{Z}", {}),
        (VICON, "{i},0,0,0,0,{x},{y},{z}", {"scale": 1}),
        ("frame,x,y,z\n", "{i},{x},{y},{z}", {"rate_hz": 4}),
        ("Point;Northing [m];Easting [m];Height [m];Time\n", "P{i};{y};{x};{z};{day}", {}),
        ("Units: mm\nDate/Time,E,N,H\n", "{us},{X},{Y},{Z}", {}),
        ("time_ms,x_mm,y_mm,z_m\n", "{ms},{X},{Y},{z}", {}),
        ("t,x,y,z\n[ms],[mm],[mm],[mm]\n", "{ms},{X},{Y},{Z}", {}),
        ("t,x,y,z\n", "{t},{x},{y},", {"height_m": 1.5}),
        (*TWO_BODIES, {"columns": ("t", "5", "6", "7")}),
    ],
)
def test_every_export_gives_the_same_track(tmp_path, head, row, form):
    track = read(tmp_path, head, row, **form)
    np.testing.assert_allclose(track.time_s - track.time_s[0], TIME_S)
    np.testing.assert_allclose(track.position, WAY)


@pytest.mark.parametrize("end", ["\n5.0,17.0,9", "\n5.0,17\n", "\n5.0,17.0,9.5,1"])
def test_a_last_row_that_is_cut_off_is_left_out(tmp_path, caplog, end):
    track = read(tmp_path, "t,x,y,z\n", "{t},{x},{y},{z}", end)
    np.testing.assert_allclose(track.position, WAY)
    assert "cut off" in caplog.text


@pytest.mark.parametrize(
    ("head", "row", "message"),
    [
        ("", "{t},{x},{y},{z}", "has no header.*--columns"),
        ("frame,x,y,z\n", "{i},{x},{y},{z}", "--rate-hz"),
        (*TWO_BODIES, "columns 2, 5 are all named 'x'.*--columns"),
        ("t,x,y,z\n", "{t},{x},{y},", "empty column for z.*--height"),
        ("t,x,y,z\n", "{t},,{y},{z}", "column 'x' is empty"),
        ("t,x,y,z\n", "15:{t:04.1f},{x},{y},{z}", "row 2, column 't'.*not a time"),
        ("date,time,x,y,z\n", "{i}.1.2027,{day},{x},{y},{z}", "row 3.*another day"),
        ("t x y z\n0 1 1 1\n9 1 1\n", "{t} {x} {y} {z}", "row 3: has 3 cells, not 4"),
    ],
)
def test_what_is_ambiguous_is_named(tmp_path, head, row, message):
    with pytest.raises(CirlocError, match=message):
        read(tmp_path, head, row)
