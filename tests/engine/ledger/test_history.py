"""The ledger as a store: files of release 0.1.0, damage, long histories, and what the reports make of mixed rows."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from worldreel.cli import app
from worldreel.engine.errors import InputError
from worldreel.engine.ledger.database import files_of, open_database
from worldreel.engine.ledger.report import run_report, steady_report
from worldreel.engine.ledger.store import DAMAGED_FILE, FILE, MIGRATIONS, Ledger
from worldreel.tools.plot import STAGE_COLOURS

RELEASED = Path(__file__).parents[2] / "data/released"
REPORT = json.loads((RELEASED / "ledger-report.json").read_text())  # what that release made of its own ledger
RUN = REPORT["run"]
PAGE = 4096


@pytest.fixture
def folder(tmp_path):
    shutil.copyfile(RELEASED / FILE, tmp_path / FILE)
    return tmp_path


@pytest.fixture
def released_rows(folder):
    with closing(sqlite3.connect(folder / FILE)) as db:
        return [json.loads(data) for (data,) in db.execute("SELECT data FROM chunks ORDER BY id")]


@pytest.fixture
def row(released_rows):
    """Makes a steady row, in which the image encoder has stopped."""
    last = released_rows[-1]
    return lambda **changes: last | {"work": last["work"] | {"encoded_frames": 0}} | changes


def put(ledger, rows):
    for values in rows:
        ledger.put(SimpleNamespace(**values))


def ledger_command(folder, *options):
    result = CliRunner().invoke(app, ["ledger", "--data-dir", *map(str, [folder, *options])], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_a_released_ledger_opens_whole(folder, released_rows):
    with closing(Ledger(folder, keep_rows=100)) as ledger:
        [session] = ledger.sessions()
        assert (session["chunks"], session["model"], session["run_id"]) == (7, "demo", RUN["id"])
        assert ledger.session_rows(session["id"]) == released_rows
        report = run_report(ledger, ledger.run())
    assert all(report[key] == REPORT[key] for key in REPORT.keys() - {"generated_at"})


@pytest.mark.parametrize("new", [True, False])
def test_only_the_owner_may_read_it(folder, new):
    (folder / FILE).chmod(0o644)
    folder = folder / "new" if new else folder
    with closing(Ledger(folder, keep_rows=100)):
        assert [path.stat().st_mode & 0o777 for path in files_of(folder / FILE)] == [0o600] * 3


def test_no_damaged_page_stops_an_engine(folder, row):
    Ledger(folder).close()
    whole, replaced = (folder / FILE).read_bytes(), 0
    pages = range(0, len(whole), PAGE)
    spoilt = [(start, PAGE) for start in pages] + [
        (44, 4),
        (60, 4),
        (whole.index(b"CREATE TABLE"), 9),
    ]  # and the schema
    files = [whole[:start] + b"\xfe" * length + whole[start + length :] for start, length in spoilt]
    for damaged in [*files, *(whole[: start + 50] for start in pages[::4])]:
        (folder / DAMAGED_FILE).unlink(missing_ok=True)
        (folder / FILE).write_bytes(damaged)
        with closing(Ledger(folder, keep_rows=100)) as ledger:
            ledger.add_run(SimpleNamespace(id="next", describe=lambda: RUN | {"id": "next"}))
            ledger.sessions(), run_report(ledger, RUN)
            put(ledger, [row(run_id="next", session_id="next")])
            assert run_report(ledger, ledger.run("next"))["chunks"] == 1
        replaced += (folder / DAMAGED_FILE).exists()
    assert replaced > len(pages) // 2


def test_a_reader_names_the_damage_and_moves_nothing(folder):
    (folder / FILE).write_text("not a database, though long enough to have a header " * 9)
    with pytest.raises(InputError, match=r"ledger\.sqlite: it is damaged"):
        ledger_command(folder)
    assert [path.name for path in folder.iterdir()] == [FILE]


def test_sessions_come_in_pages_and_go_with_their_rows(tmp_path, row):
    with closing(Ledger(tmp_path, keep_rows=5)) as ledger:
        ledger.add_run(SimpleNamespace(id="r", describe=lambda: RUN | {"model": "/models/private/mine"}))
        put(ledger, [row(run_id="r", session_id=name, chunk=n, created_at=n) for name in "abcd" for n in (0, 1, 1)])
        assert [(s["id"], s["chunks"], s["created_at"], s["updated_at"]) for s in ledger.sessions()] == [
            ("d", 2, 0, 1),
            ("c", 2, 0, 1),
            ("b", 1, 1, 1),
        ]
        assert [(session["id"], session["model"]) for session in ledger.sessions(1, after="d")] == [("c", "mine")]
        assert ledger.sessions(after="b") == ledger.sessions(after="unknown") == []


def test_a_question_costs_the_same_however_long_the_history(tmp_path, monkeypatch):
    """In steps of SQLite's own machine, which a busy computer does not change."""
    monkeypatch.setattr("worldreel.engine.ledger.store.REPORT_ROWS", 10)

    def steps(rows):
        count, folder = [], tmp_path / str(rows)
        database = open_database(folder / FILE, MIGRATIONS)
        monkeypatch.setattr("worldreel.engine.ledger.store.open_database", lambda *_: database)
        with closing(Ledger(folder)) as ledger:
            values = [("run", f"s{n // 5}", n, "32x32" if n < 40 else "16x16", n % 2) for n in range(rows)]
            database.executemany("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?, '{}')", values)
            database.set_progress_handler(lambda: count.append(1), 1)
            assert [len(ledger.run_rows("run", size=size)) for size in (None, "32x32", "48x48")] == [20, 20, 0]
            assert len(ledger.run_rows("run", steady_only=True)) == 10
            assert len(ledger.sessions(5)) == len(ledger.sessions(5, "s9")) == len(ledger.session_rows("s3")) == 5
        return len(count)

    assert steps(5000) < 1.1 * steps(100)


def test_the_report_compares_like_with_like_and_says_what_it_left_out(row):
    short = RUN["preset"] | {"chunk_frames": 1, "steps": 2}
    rows = [
        row(chunk=0, preset=short, steady=False, conditioning_ms=900, text_ms=70),
        row(chunk=9, preset=short, conditioning_ms=300, work={"encoded_frames": 1}),
        row(chunk=20, preset=RUN["preset"], conditioning_ms=0),
        row(chunk=21, preset=short, size="32x32", conditioning_ms=0),
        row(chunk=30, preset=short, conditioning_ms=0, denoise_ms=7, cache_write_ms=3, delivery_interval_ms=250),
        row(chunk=31, preset=short, conditioning_ms=0, cache_write_ms=0),
        row(chunk=32, preset=RUN["preset"], conditioning_ms=0, recalled=True, cache_write_ms=None),
    ]
    report = steady_report(RUN, rows)
    assert (report["chunks"], report["preset"], report["stages"]["conditioning_ms"]) == (1, short, 0)
    assert (report["dit"]["wall_ms"], report["dit"]["forwards_per_chunk"], report["end_to_end"]["fps"]) == (10, 3, 16)
    assert {group["reason"]: group["first_chunk"] for group in report["left_out"]} == {
        "window_filling": 0,
        "image_encoder": 9,
        "other_preset": 20,
        "other_size": 21,
        "not_committed": 31,
        "recalled": 32,
    }
    latest = report["latest"]
    assert (latest["mean_ms"]["conditioning_ms"], latest["max_ms"]["text_ms"]) == (pytest.approx(1200 / 7), 70)
    assert steady_report(RUN, rows[-2:])["dit"]["wall_ms"] is None


def test_the_command_shows_why_a_chunk_was_slow(folder, row):
    with closing(Ledger(folder, keep_rows=100)) as ledger:
        slow = row(session_id="[b]", chunk=8, queue_ms=4321, encode_ms=987, deadline_slack_ms=-5, restore={"ms": 60})
        put(ledger, [row(session_id="[b]", chunk=7), slow])
    assert "0-4" in (summary := ledger_command(folder)) and "window not yet full" in summary
    assert [line.split()[0] for line in ledger_command(folder, "--sessions").splitlines()][:2] == ["session", "[b]"]
    _, titles, _, line = ledger_command(folder, "--session", "[b]", "--plot", folder / "a.png").splitlines()
    shown = dict(zip(titles.split(), line.split(), strict=True))
    assert (shown["chunk"], shown["queue"], shown["encode"], shown["notes"]) == ("8", "4321.0", "987.0", "LATE")
    assert shown["restore"] == "60.0" and float(shown["total"]) > 4321 + 987 + 60
    without_legend = np.asarray(Image.open(folder / "a.png").convert("RGB"))[:, :900]
    for stage in ("queue", "encode"):
        assert (without_legend == list(bytes.fromhex(STAGE_COLOURS[stage][1:]))).all(-1).sum() > 5000
    assert json.loads(ledger_command(folder, "--session", "[b]", "--after", 7, "--json")) == [slow]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--session nobody", "session: .*--sessions lists"),
        ("--session a --size 16x16", "size: does not go with --session"),
        ("--session a --after b", "after: must be a chunk's number"),
        ("--sessions --plot a.png", "plot: does not go with --sessions"),
        ("--predict --session a", "session: needs a measured run"),
        ("--after 3", "after: goes with --sessions or --session"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(folder, options, message):
    with pytest.raises(InputError, match=message):
        ledger_command(folder, *options.split())
