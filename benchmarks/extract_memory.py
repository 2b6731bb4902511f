"""Peak memory, time and bytes fetched when `worldreel weights extract` takes 1 GB from a file of over 4 GB.

    python benchmarks/extract_memory.py [FOLDER]

Linux only. Needs 8 GB in FOLDER (the default is the temporary folder) and removes what it writes.
"""

import multiprocessing
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors import safe_open

from worldreel.engine.checkpoints.files import open_checkpoint, remote  # noqa: F401 (imported before the baseline is taken)
from worldreel.tools.weights.extract import extract

SIDE = 16384  # a float32 square of this side is 1 GiB
CASES = [  # prefix, dtype, over HTTP
    ("layers.", None, False),
    ("one.", "bfloat16", False),
    ("transposed.", None, False),
    ("layers.", None, True),
    ("transposed.", None, True),
]


def write_checkpoint(path: Path) -> None:
    square = torch.empty(SIDE, SIDE).uniform_()
    checkpoint = {
        "optimizer": [torch.zeros(SIDE, SIDE) for _ in range(3)],
        "one": {"weight": square},
        "transposed": {"weight": square.T},
        "layers": [rows.clone() for rows in square.chunk(256)],  # these lie past 4 GiB, so they need ZIP64
    }
    torch.save(checkpoint, path)


def serve(path: Path, sent: list[int]) -> str:
    class Ranges(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {first}-{last}/{path.stat().st_size}")
            self.send_header("Content-Length", str(last - first + 1))
            self.end_headers()
            with path.open("rb") as file:
                sent.append(self.connection.sendfile(file, first, last - first + 1))

        def log_message(self, format: str, *args: object) -> None:
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Ranges)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}/{path.name}"


def status_bytes(field: str) -> int:
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) * 1024


def measure(location: str, prefix: str, dtype: str | None, out: Path) -> tuple[int, int, float]:
    """In a fresh process: bytes selected, peak resident bytes beyond the imports, seconds."""
    before, start = status_bytes("VmRSS"), time.perf_counter()
    selection = open_checkpoint(location).select(prefix)
    extract(selection, out, dtype)
    selected = sum(tensor.nbytes for tensor in selection.tensors.values())
    return selected, status_bytes("VmHWM") - before, time.perf_counter() - start


def check(path: Path, prefix: str, dtype: str | None, out: Path) -> None:
    branch = torch.load(path, mmap=True)[prefix.rstrip(".")]
    with safe_open(out, "pt") as written:
        for name, tensor in branch.items() if isinstance(branch, dict) else enumerate(branch):
            assert torch.equal(written.get_tensor(str(name)), tensor.to(getattr(torch, dtype or "float32"))), name


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if len(sys.argv) > 1 else None) as folder:
        path, out = Path(folder, "big.ckpt"), Path(folder, "out.safetensors")
        write_checkpoint(path)
        sent: list[int] = []
        url = serve(path, sent)
        print(f"file of {path.stat().st_size / 1e9:.2f} GB")
        for prefix, dtype, http in CASES:
            sent.clear()
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                selected, peak, seconds = pool.submit(measure, url if http else str(path), prefix, dtype, out).result()
            check(path, prefix, dtype, out)
            out.unlink()
            fetched = f", fetched {sum(sent) / selected - 1:.4%} more than selected" if http else ""
            result = f"{selected / 1e9:.2f} GB in {seconds:.1f} s, peak {peak / 1e6:.0f} MB{fetched}"
            print(f"{prefix} as {dtype or 'saved'}: {result}")


if __name__ == "__main__":
    main()
