"""From a result to what people read: figures, tables, the executed notebook and its folder."""

from pathlib import Path

TEMPLATES = Path(__file__).parent / "templates"
