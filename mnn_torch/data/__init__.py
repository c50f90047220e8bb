"""The demo's model and photo, which the tutorials use too."""

from pathlib import Path

UPSCALER = Path(__file__).with_name("upscaler.mnn")
PHOTO = Path(__file__).with_name("astronaut.jpg")
