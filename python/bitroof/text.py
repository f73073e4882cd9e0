"""Text from a user's file, made safe to print. Apart from terminal.py, which imports rich."""

import re


def escape_controls(text: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda c: f"\\x{ord(c[0]):02x}", text)
