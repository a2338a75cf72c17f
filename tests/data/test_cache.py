"""The kept records of a large table give what the file itself would."""

import gzip
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from omni_rl.core.errors import BadRowError
from omni_rl.data.tables import cache, spool, tables
from omni_rl.data.tables.tables import read_table
from tests.support.tables import question, rewrite, write_jsonl

LINES = b'{"a": 1}\n\nnot JSON\n{"b": 1, "b": 2}\n[1]\n{"a": "\\ud800", "c": NaN}\n{"d": 4}\n'
FILES = {
    "rows.jsonl": LINES,
    "rows.jsonl.gz": gzip.compress(LINES),
    "rows.json": json.dumps([question(0), question(1)]).encode(),
    "rows.csv": "a,b\n1,café\n1,2,3\n".encode(),
    "rows.tsv": b'a\tb\n"Hi" she said\t2\n',
}


@pytest.fixture(autouse=True)
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "LARGE_BYTES", 0)
    return tmp_path / "cache/omni_rl/tables"


@pytest.fixture
def file(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", map(question, range(3)))
    return tmp_path / "rows.jsonl"


@pytest.fixture
def conversions(monkeypatch):
    """One item for each time that a file was read to its end."""
    convert, done = spool._write, []
    monkeypatch.setattr(spool, "_write", lambda *arguments: done.append(convert(*arguments)))
    return done


def content(file, **options):
    table, rows = read_table([file], file.parent, **options), []
    for index in range(table.length):
        try:
            rows.append(repr(table.read(index)))
        except BadRowError as error:
            rows.append(str(error))
    return table.columns, rows


@pytest.mark.parametrize("name", FILES)
def test_a_kept_table_has_the_same_rows_and_faults(name, tmp_path, conversions, monkeypatch):
    (file := tmp_path / name).write_bytes(FILES[name])
    first, second = content(file), content(file)
    assert len(conversions) == 1
    monkeypatch.setattr(tables, "LARGE_BYTES", 1000)
    assert first == second == content(file) and len(conversions) == 2


def test_the_columns_are_those_of_every_good_row(file):
    file.write_bytes(LINES)
    assert content(file)[0] == ("a", "c", "d")


def test_a_kept_table_still_warns_of_its_quotes(tmp_path, caplog):
    (file := tmp_path / "rows.tsv").write_bytes(FILES["rows.tsv"])
    assert content(file) == content(file)
    assert caplog.text.count("text after a closing quote") == 2


def test_an_edit_that_leaves_size_and_times_alone_is_seen(file):
    before = read_table([file], file.parent)
    rewrite(file, file.read_bytes().replace(b"owl", b"eel"))
    after = read_table([file], file.parent)
    assert after.read(2).values["choices"][2] == "eel" and after.fingerprint != before.fingerprint


def test_other_options_read_the_file_again(tmp_path):
    (file := tmp_path / "rows.csv").write_bytes("x,y\né,b\n1,2\n".encode())
    assert content(file)[0] == ("x", "y")
    assert content(file, expected=["b"])[0] == ("é", "b")
    assert content(file, expected=["b"], encoding="cp1252")[0] == ("Ã©", "b")


def test_a_file_that_changes_while_it_is_read_is_not_kept(file, monkeypatch):
    original, convert = file.read_bytes(), spool._write

    def edit_first(*arguments):
        write_jsonl(file, [question(7)])
        convert(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(spool, "_write", edit_first)
        assert not read_table([file], file.parent).fingerprint
    file.write_bytes(original)
    assert read_table([file], file.parent).length == 3


@pytest.mark.parametrize("damage", [lambda b: b[:-30], lambda b: b.replace(b"owl", b"eel", 1)])
def test_a_damaged_entry_is_replaced(file, kept, conversions, damage):
    first = content(file)
    (entry,) = kept.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert content(file) == content(file) == first and len(conversions) == 2


def test_an_open_table_outlives_its_file_and_the_cache(file, kept):
    content(file)
    table = read_table([file], file.parent)
    for path in (file, *kept.iterdir()):
        path.write_bytes(b"")
    shutil.rmtree(kept)
    assert table.read(2).values == question(2)


def test_a_cache_that_cannot_be_written_gives_one_warning(file, tmp_path, caplog):
    (tmp_path / "cache").touch()
    assert content(file) == content(file)
    assert caplog.text.count("cannot be written") == 1


def test_runs_that_start_together_share_one_entry(file, kept, caplog):
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(content, [file] * 12)
    assert others == [first] * 11 and len(list(kept.iterdir())) == 1 and not caplog.text


def test_the_entry_used_longest_ago_makes_room(kept, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)

    def is_kept(name, size=1000):
        written = []
        cache.write_cached(
            io.BytesIO(), lambda f: written.append(f.write(bytes(size))), "tables", name
        )
        return not written

    assert not is_kept(1) and not is_kept(2)
    for path in kept.iterdir():
        os.utime(path, (0, 0))
    assert is_kept(1) and not is_kept(3) and not is_kept(4, 2501)
    assert [is_kept(1), is_kept(3), is_kept(4, 2501), is_kept(2)] == [True, True, False, False]
    assert {path.stat().st_mode & 0o077 for path in kept.iterdir()} == {0}
