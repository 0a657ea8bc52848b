import csv

import numpy as np
import pytest

from cirloc_shared import tables
from cirloc_shared.errors import CirlocError
from cirloc_shared.tables import Table, write_table


def read(tmp_path, content):
    path = tmp_path / "table.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(path, ["name", "x"], ["y"]).read(10**6)


@pytest.mark.parametrize(
    "content",
    [
        "name,x,y\na,1.5,-2\nb,0.25,\n",
        "\ufeffName;X (m);Y [m]\r\na;1,5;-2\r\nb;0,25;\r\n",
        "Survey of hall 3, x first\n\nname\tx\ty\n\na\t1.5\t-2\n\t\t\n  \nb\t0.25\tNaN",
        'sep=,\n"name","x","y"\n"a","1,5","-2"\n# a note\n"b","0,25","N/A"\n',
        "y | x | name\r\N{MINUS SIGN}2 | +1.5 | a\r | 2.5E-1 | b\r",
        "name,x,y\na,1.5,-2,\nb,.25,,\n",
        "name,x,y,\na,1.5,-2\nb,.25,\n",
        ",name,x,y\n0,a,1.5,-2\n1,b,.25,\n",
    ],
)
def test_every_way_of_saving_gives_the_same_table(tmp_path, content):
    chunk = read(tmp_path, content)
    assert chunk.text("name").to_pylist() == ["a", "b"]
    np.testing.assert_equal(chunk.numbers(["x", "y"], gaps=True), [[1.5, -2], [0.25, np.nan]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("title\nname,X\n\na,1\n \nb,far\n", "row 6, column 'X': 'far' is not a number"),
        ("name,x\na,inf\n", "row 2, column 'x': 'inf' is not a number"),
        ("name,x\na,\n", "row 2, column 'x': '' is missing"),
        ('name,x\na,"1,234"\n', "'1,234' is not a number with '.'"),
        ("name;x\na;1,5\nb;2,5\nc;1.234\n", "row 4, column 'x': '1.234' is not a number with ','"),
        ("name,x\na,1\n\nb,1,5\n", "row 4: has 3 cells, not 2"),
        ("name,z\na,1\n", "has no column 'x'"),
        ("name,x,X\na,1,2\n", "2 columns are named 'x'"),
        ("name,x\n", "no rows"),
        ("", "is empty"),
        ("name,x\na,1\n".encode("utf-16"), "save it as 'CSV UTF-8'"),
    ],
)
def test_a_mistake_is_named(tmp_path, content, message):
    with pytest.raises(CirlocError, match=message):
        read(tmp_path, content).numbers(["x"])


def test_rows_keep_their_numbers_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_BYTES", 256)
    lines = [("", " ", "# note")[i % 3] if i % 7 == 0 else f"a,{i}" for i in range(2, 900)]
    chunk = read(tmp_path, "\n".join(["name,x", *lines]))
    assert (
        chunk.rows.tolist() == chunk.integers("x").tolist() == [i for i in range(2, 900) if i % 7]
    )


def test_integers_keep_all_their_bits(tmp_path):
    chunk = read(tmp_path, f"name,x\na,{2**63 - 1}\nb,0xFF\nc,+7.0\n")
    assert chunk.integers("x").tolist() == [2**63 - 1, 255, 7]
    for cell in ("1.09951E+12", 2**63, "1.5"):
        with pytest.raises(CirlocError, match="row 2, column 'x'"):
            read(tmp_path, f"name,x\na,{cell}\n").integers("x")


def test_written_text_stays_text(tmp_path):
    names = ["=1+1", 'a,"b"\nc', "-3", "@x"]
    chunks = [
        {"name": [name], "x": np.float32([x])}
        for name, x in zip(names, [0.1, np.nan, 2, -1e-9], strict=True)
    ]
    assert write_table(tmp_path / "out.csv", chunks) == 4
    with (tmp_path / "out.csv").open(newline="") as file:
        assert list(csv.reader(file)) == [
            ["name", "x"],
            ["'=1+1", "0.1"],
            [names[1], ""],
            ["-3", "2"],
            ["'@x", "0"],
        ]
