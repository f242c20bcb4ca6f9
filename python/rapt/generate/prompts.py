"""From the command line's prompts to token ids."""

from pathlib import Path
from typing import Any

_MARK = "<rapt-prompt>"


def read(path: Path) -> str:
    """The file's text without its last line break."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL characters, expected text in UTF-8")
    if not text.removesuffix("\n"):
        raise ValueError(f"{path} is empty, expected a prompt")
    return text.removesuffix("\n")


def encode(tokenizer: Any, text: str, raw: bool) -> list[int]:
    """A special token's spelling inside the text stays text."""
    text.encode()  # names the position of a byte that the command line could not decode

    def in_template(content: str) -> str:
        chat = [{"role": "user", "content": content}]
        return str(tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True))

    def ids(piece: str, **options: bool) -> list[int]:
        return list(tokenizer.encode(piece, **options))

    if raw or not tokenizer.chat_template:
        return ids(text, split_special_tokens=True)
    as_text = ids(text, add_special_tokens=False, split_special_tokens=True)
    if as_text == ids(text, add_special_tokens=False):
        return ids(in_template(text), add_special_tokens=False)
    before, _, after = in_template(_MARK).partition(_MARK)
    return ids(before, add_special_tokens=False) + as_text + ids(after, add_special_tokens=False)
