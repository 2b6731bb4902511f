"""The ledger's answer to "why was that chunk slow?", as tables: which sessions there are, and one session's chunks."""

from datetime import datetime
from typing import Any

from worldreel.engine.ledger.report import LEFT_OUT, WAITS, waits_of

STAGE_TITLES = [name.removesuffix("_ms") for name in WAITS]


def print_sessions(sessions: list[dict[str, Any]]) -> None:
    def line(session: dict[str, Any]) -> list[str]:
        started = datetime.fromtimestamp(session["created_at"]).strftime("%Y-%m-%d %H:%M:%S")
        return [session["id"], started, session["size"], str(session["chunks"]), session["run_id"] or "-"]

    print_columns([["session", "started", "size", "chunks", "run"], *map(line, sessions)])


def print_chunks(rows: list[dict[str, Any]]) -> None:
    def line(row: dict[str, Any]) -> list[str]:
        times = waits_of(row).values()
        cells = map(ms, [*times, sum(filter(None, times)), row["deadline_slack_ms"]])
        return [str(row["chunk"]), *cells, ", ".join(causes(row))]

    print(f"{rows[0]['session_id']} at {rows[0]['size']}. Times are in ms.")
    print_columns([["chunk", *STAGE_TITLES, "total", "slack", "notes"], *map(line, rows)])


def causes(row: dict[str, Any]) -> list[str]:
    """What set this chunk apart from a steady one."""
    applies = {
        "LATE": (row["deadline_slack_ms"] or 0) < 0,
        "recalled": row.get("recalled"),
        "new prompt": row["work"]["new_prompt"],
        "image encoder": row["work"]["encoded_frames"],
    }
    return [cause for cause, present in applies.items() if present]


def print_left_out(report: dict[str, Any]) -> None:
    def line(label: str, group: dict[str, Any]) -> list[str]:
        numbers = f"{group['first_chunk']}-{group['last_chunk']}"
        return [str(group["chunks"]), numbers, *(ms(group["mean_ms"][name]) for name in WAITS), label]

    if report["left_out"]:
        print("Mean ms of the chunks that the steady state leaves out, and of all the latest:")
        lines = [line(LEFT_OUT[group["reason"]], group) for group in report["left_out"]]
        print_columns([["chunks", "numbers", *STAGE_TITLES, "why"], *lines, line("all", report["latest"])])


def ms(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def print_columns(lines: list[list[str]]) -> None:
    """Never wrapped or cut to a terminal's width, so that an id can be copied and a line found with grep."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for *cells, last in lines:
        print(" ".join([*map(str.rjust, cells, widths), "", last]).rstrip())
