"""`--help` in sections, with the common options first."""

from typing import Any

from typer.core import TyperCommand

# The sections of the engine's and the server's options, in order. A command's own options come before these, and any
# that are named nowhere come last.
SECTIONS = {
    "Common options": "model host port api_key device ranks precision decoder max_size",
    "Model": "base_model model_aliases decoder_latents upscaler",
    "Sampling": "preset steps shift chunk_frames window sink",
    "Speed and memory": "attention fp8_attention fp16_decoder eager overlap split_vae text_encoder",
    "Capacity": "max_streams park_memory_gb max_queue max_watchers admit max_frames request_memory_mb",
    "Access": "allow_origins image_hosts file_root root_path",
    "Storage": "data_dir database store clip_ttl clip_storage_gb walk_ttl walk_storage_gb",
    "Timeouts": "stream_timeout client_timeout resume_window restart_window fault_timeout hang_timeout drain_timeout",
    "Ledger and logs": "ledger_rows peak_tflops log_format",
    "Several machines": "advertise_url replica rank_address rank_secret",
}
OTHER_SECTION = "Other options"
VIDEO_SECTION = "The video"  # the request's options
MAX_FLAG_WIDTH = 26  # a longer flag gets a line of its own


def section_of(name: str) -> str:
    return next((title for title, names in SECTIONS.items() if name in names.split()), OTHER_SECTION)


def place_of(name: str) -> int:
    """Sorts options as `SECTIONS` lists them."""
    listed = " ".join(SECTIONS.values()).split()
    return listed.index(name) if name in listed else len(listed)


class SectionedCommand(TyperCommand):
    """An option's section is its `rich_help_panel`. The text is plain, since Rich's tables cut long names short."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            title = getattr(parameter, "rich_help_panel", None) or "Options"
            if row := parameter.get_help_record(ctx):
                sections.setdefault(OTHER_SECTION if parameter.name == "help" else title, []).append(row)
        shared = [*SECTIONS, OTHER_SECTION]
        own = [title for title in sections if title not in shared]
        for title in own + [title for title in shared if title in sections]:
            with formatter.section(title):
                formatter.write_dl(sections[title], col_max=MAX_FLAG_WIDTH)
        if any(title in sections for title in SECTIONS):
            formatter.write_paragraph()
            formatter.write_text(
                'From "Common options" on, each flag is also a variable: --max-size is WORLDREEL_MAX_SIZE.'
            )
